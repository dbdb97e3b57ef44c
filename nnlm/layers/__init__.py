"""The layer types, a file a family."""
