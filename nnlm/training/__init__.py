"""The training loop, the run folder and resuming."""
