"""The controller of the workload `pipeline`: placement, scheduling and the HTTP API. It imports no torch."""
