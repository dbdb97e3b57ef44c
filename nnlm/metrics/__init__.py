"""Perplexities, error rates and OOVs, and the reports that hold them."""
