"""From a corpus to the chunks that a network reads."""
