"""Optimizers, and the exchange of gradients between ranks."""
