"""Estimating n-gram models in bounded memory."""
