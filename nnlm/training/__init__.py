"""The training loop, optimizers, schedules and logs."""
