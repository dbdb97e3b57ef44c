"""Finding speech or keywords in audio, by a model's probabilities at each frame."""
