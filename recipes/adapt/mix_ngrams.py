"""The perplexity of two interpolated n-grams over one vocabulary. The weight is fitted on the first text.

Both were padded to the vocabulary's size, so each gives a word that it never saw a proper share.
"""

import sys
from pathlib import Path

import kenlm
import numpy as np

from nnlm.lm.mixture import best_weight, mix


def log_probs(model: kenlm.Model, text: Path, known: set[str]) -> np.ndarray:
    sentences = filter(None, map(str.split, text.read_text("utf-8").splitlines()))
    lines = (" ".join(word if word in known else "UNK" for word in words) for words in sentences)
    return np.log(10) * np.array([score for line in lines for score, *_ in model.full_scores(line)])


def main(words: str, general: str, own: str, *texts: str) -> None:
    known = set(Path(words).read_text("utf-8").split()) - {"<unk>"}
    models, weight = [kenlm.Model(general), kenlm.Model(own)], None
    for text in texts:
        first, second = (log_probs(model, Path(text), known) for model in models)
        weight = best_weight(first, second) if weight is None else weight
        mixed = np.exp(-mix(first, second, weight).mean())
        print(f"{text}: perplexity {mixed:.2f} over {len(first):,} tokens, at weight {weight:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
