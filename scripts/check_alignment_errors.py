#!/usr/bin/env python3
"""How faults in a transcript move its words' times, and how well the confidence finds wrong words.

SCORES are wav2vec2's posteriors in .npz, TOKENS their letters, and REFERENCES the true transcripts. The true
times are those of plain Viterbi on the true transcript.
"""

import difflib
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np
from scipy.special import log_softmax
from scipy.stats import mannwhitneyu

from nnlm.data.speech.score_files import read_tokens
from nnlm.search.ctc import forced_path, word_times
from nnlm.search.ctc.alphabet import Alphabet

SECONDS, ROUNDS = 0.02, 5


@contextmanager
def plain_viterbi():
    with patch.object(forced_path, "_GARBAGE_ENTRY", 1e9), patch.object(word_times, "_PAUSE_COST", 0):
        yield


def omissions(utterances, rng):
    """Yield each kind of omission with the scores, the words that are left, and their true times."""
    for at, (scores, words, times) in enumerate(utterances):
        count, places = len(words), np.arange(len(words))
        start, (first, last) = rng.integers(count), rng.integers(count // 3 + 1, size=2)
        for kind, kept in {
            "nothing": places >= 0,
            "15% of the words": rng.random(count) > 0.15,
            "a run of 3 to 8 words": (places < start) | (places >= start + rng.integers(3, 9)),
            "up to a third at each end": (places >= first) & (places < count - last),
        }.items():
            yield kind, scores, [words[place] for place in places[kept]], times[kept]
        others = rng.choice(np.delete(np.arange(len(utterances)), at), 2, replace=False)
        (omitted, _, _), (later, later_words, later_times) = (utterances[other] for other in others)
        later_times = later_times + SECONDS * (len(scores) + len(omitted))
        joined = np.vstack([scores, omitted, later])
        yield "the middle utterance of three", joined, words + later_words, np.vstack([times, later_times])


def corruptions(utterances, rng):
    """Yield each kind of wrong word with the scores, a transcript, and which of its words are wrong."""
    spoken = [word for _, words, _ in utterances for word in words]
    vocabulary = sorted(set(spoken))
    for scores, words, _ in utterances:
        for kind in "substituted", "substituted by the most similar", "inserted":
            marked = []
            for word in words:
                hit, other = rng.random() < 0.1, spoken[rng.integers(len(spoken))]
                if hit and kind.endswith("similar"):
                    other = difflib.get_close_matches(word, vocabulary, 2, 0)[1]
                marked += [(other, kind == "inserted" or other != word)] * hit
                marked += [(word, False)] * (not hit or kind == "inserted")
            yield kind, scores, *zip(*marked, strict=True)


@click.command(help=__doc__)
@click.argument("tokens", type=click.Path(exists=True, path_type=Path))
@click.argument("scores", type=click.Path(exists=True))
@click.argument("references", type=click.File(encoding="utf-8"))
def main(tokens, scores, references):
    alphabet, rng = Alphabet(read_tokens(tokens).symbols, str(tokens)), np.random.default_rng(0)

    def aligned(scores, words, end=""):
        labels = [alphabet.symbols.index(letter) for letter in "|".join(words) + end]
        return alphabet.timed_words(scores, labels, SECONDS)

    def times(*arguments):
        return np.reshape([(word.start, word.start + word.duration) for word in aligned(*arguments)], (-1, 2))

    with np.load(scores) as file:
        said = [(log_softmax(file[key].astype("f4"), 1), words) for key, *words in map(str.split, references)]
    with plain_viterbi():  # wav2vec2 also marks the end of the last word
        utterances = [(scores, words, times(scores, words, "|")) for scores, words in said]

    errors = {}
    for kind, scores, words, true in (case for _ in range(ROUNDS) for case in omissions(utterances, rng)):
        for method, setting in ("plain", plain_viterbi()), ("nnlm", nullcontext()):
            with setting:
                errors.setdefault((kind, method), []).extend(abs(times(scores, words) - true).max(axis=1))
    for (kind, method), found in errors.items():
        shares = (f"{np.mean(np.array(found) > limit + 1e-6):.1%} over {limit} s" for limit in (0, 0.1, 0.5))
        click.echo(f"lacking {kind}, {method}: {len(found):,} words, {', '.join(shares)}")

    right, wrong = [word.confidence for each in said for word in aligned(*each)], {}
    for kind, scores, words, marks in corruptions(utterances * ROUNDS, rng):
        found = zip(aligned(scores, words), marks, strict=True)
        wrong.setdefault(kind, []).extend(word.confidence for word, is_wrong in found if is_wrong)
    for kind, found in {"right": right, **wrong}.items():
        area = mannwhitneyu(right, found).statistic / len(right) / len(found)
        low = np.mean(np.array(found) < 0.5)
        click.echo(f"{kind}: {len(found):,} words, {low:.1%} under 0.5, area under the ROC curve {area:.3f}")


if __name__ == "__main__":
    main()
