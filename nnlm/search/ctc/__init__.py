"""Beam search over a CTC recognizer's scores."""
