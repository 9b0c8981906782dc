"""The probe, as far as it happens on the control node: what to ask of hosts, and how they compare."""
