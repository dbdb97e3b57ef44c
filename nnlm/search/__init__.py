"""The searches: n-best lists, lattices and CTC beam search, with the terms, tuner and tally they share."""
