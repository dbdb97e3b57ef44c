"""The jobs: a typed request for each, the call that does it, and the report that it returns."""
