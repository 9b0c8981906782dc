"""The processes that a cluster runs: its controller, and the stages of a model."""
