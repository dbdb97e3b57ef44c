"""Raw text whose entropy is known."""

import numpy as np

SUBJECTS = "Mr. Brown", "The girl", "Her brother", "An old sailor"
VERBS = "bought", "painted", "didn\u2019t find", "counted"
THINGS = "12 apples", "the green door", "a well-known boat", "nothing at all"


def book(sentences=1200, seed=0):
    """Prose in paragraphs. A sentence is one of 64, so its entropy is ln 64."""
    picks = np.random.default_rng(seed).integers(4, size=(sentences, 3))
    lines = [f"{SUBJECTS[a]} {VERBS[b]} {THINGS[c]}." for a, b, c in picks]
    return "\n\n".join(" ".join(lines[at : at + 6]) for at in range(0, sentences, 6))
