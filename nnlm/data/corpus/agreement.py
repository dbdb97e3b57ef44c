"""Whether corpora are alike enough to train one model."""

from collections.abc import Iterator, Sequence

from nnlm.data.corpus.reader import Corpus, Stream
from nnlm.data.text.transcript_units import saved_units
from nnlm.errors import InputError


def _content(stream: Stream) -> str:
    if stream.width is None:
        return "integers without a vocabulary" if stream.vocabulary is None else "symbols"
    return f"{stream.width} columns of numbers"


def _differences(first: Corpus, other: Corpus) -> Iterator[tuple[str, str]]:
    """What each has. Text has `oov` only where words were replaced."""
    ours, theirs = ([name for name in corpus.streams if name != "oov"] for corpus in (first, other))
    if ours != theirs:
        yield f"the streams {', '.join(ours)}", ", ".join(theirs)
        return
    for name in ours:
        one, two = first.streams[name], other.streams[name]
        if _content(one) != _content(two):
            yield f"{_content(one)} in '{name}'", _content(two)
        elif one.vocabulary and two.vocabulary:
            units, others = (
                saved_units(one.frontend, one.vocabulary),
                saved_units(two.frontend, two.vocabulary),
            )
            if not units.splits_like(others):
                yield f"the units {units.kind} in '{name}'", f"other units ({others.kind})"


def check_alike(corpora: Sequence[Corpus]) -> None:
    """They are named as the entries of `data.train`."""
    for index, other in enumerate(corpora[1:], 1):
        for ours, theirs in _differences(corpora[0], other):
            raise InputError(
                f"data.train.0 has {ours}, but data.train.{index} has {theirs}; prepare them alike"
            )
