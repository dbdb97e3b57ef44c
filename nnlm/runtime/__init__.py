"""The one way to run a trained network."""
