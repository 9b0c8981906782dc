"""The workload `torch`: a controller that forms cohorts, and the service that runs a host's ranks."""
