"""The corpus format, and what a model learns about a corpus's streams."""
