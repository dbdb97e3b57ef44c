"""Rescoring word lattices: order them, expand the best paths, score those, and choose."""
