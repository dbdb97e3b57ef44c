"""Words, the units that they are split into, and importing text."""
