"""The probe, as far as it happens on a host. `survey.survey` is the way in."""
