"""The steps of a deploy that span several concerns: survey, switch, wait and prune."""
