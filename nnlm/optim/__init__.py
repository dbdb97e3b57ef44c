"""Optimizers, schedules, and the exchange of gradients between ranks."""
