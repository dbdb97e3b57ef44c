"""compare.py REFERENCES BASELINE OTHER...: each system's gain over the baseline, by a paired bootstrap."""

import sys
from pathlib import Path

import numpy as np

from nnlm.formats.nbest import read_sentences
from nnlm.metrics.errors import edit_errors
from nnlm.search.tally import gain_interval


def errors(references, path):
    found = read_sentences(path)
    return np.array([edit_errors(truth.split(), found[key].split()) for key, truth in references.items()])


def main(reference_file, baseline, *others):
    references = read_sentences(reference_file)
    words = np.array([len(truth.split()) for truth in references.values()])
    for other in others:
        saved = errors(references, baseline) - errors(references, other)
        gain, (low, high) = 100 * saved.sum() / words.sum(), gain_interval(saved, words)
        print(f"{other.stem} over {baseline.stem}: gain {gain:.2f} (95% interval {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
