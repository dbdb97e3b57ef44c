"""Scoring sentences, each taken alone."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nnlm.api.evaluating import open_ngram
from nnlm.backend.device import HostArray
from nnlm.errors import InputError
from nnlm.formats.text import STDIN, display_name, read_lines, split_words, without_markers
from nnlm.lm.base import LanguageModel
from nnlm.lm.interpolation import JointVocabulary
from nnlm.lm.network import NetworkModel
from nnlm.lm.ngram import Ngram
from nnlm.metrics.errors import count_words
from nnlm.metrics.oov import OovCounter
from nnlm.requests.base import method_takes
from nnlm.requests.searching import LineScoresRequest, LinesRequest, ScoreOptions, ScoreRequest

if TYPE_CHECKING:
    from nnlm.api.model import Model

log = logging.getLogger(__name__)

_WORDS_AT_ONCE = 50_000
_KEPT_MODELS = 3
_UNKNOWN_LOG_PROB = math.log(1e-8)  # below that of most rare words


class Scored(NamedTuple):
    """A sentence's symbols, `</s>` last, each with its natural log-probability and whether it is OOV."""

    symbols: list[str]
    log_probs: HostArray
    oov: HostArray

    @property
    def total(self) -> float:
        return float(self.log_probs.sum())


class ScoredLine(NamedTuple):
    key: str | None
    scores: list[float]  # the line's one score, or each token's


def language_model(
    model: Model, normalized: bool = True, ngram: Ngram | None = None, lanes: int | None = None
) -> LanguageModel:
    """Return the model as the searches use it, alone or mixed with an n-gram.

    Making one takes time in proportion to the vocabulary, so the model keeps its last few.
    """
    kept, key = model._language_models, (normalized, lanes, ngram and ngram.identity)
    if (found := kept.get(key)) is None:
        found = model._ngram or NetworkModel(
            model.runtime, str(model.path), normalized, model.config.training.mode == "streamed", lanes
        )
        if ngram:
            found = JointVocabulary(model._tokens, ngram).mixture(found)
        model._language_models = dict([*kept.items(), (key, found)][-_KEPT_MODELS:])
    return found


def _open(model: Model, options: ScoreOptions) -> tuple[LanguageModel, OovCounter]:
    if not model._ngram:
        model.runtime.language_output(options.normalized)  # refuse any other model before a long load
    ngram = open_ngram(model, options, "unordered")
    scorer = language_model(model, options.normalized, ngram, options.batch_size)
    return scorer, OovCounter(model._tokens)


def _batches(sentences: Iterable[list[str]]) -> Iterator[list[list[str]]]:
    batch, words = [], 0
    for sentence in sentences:
        batch.append(without_markers(sentence))
        words += len(sentence) + 1
        if words >= _WORDS_AT_ONCE:
            yield batch
            batch, words = [], 0
    if batch:
        yield batch


def _scored(
    model: LanguageModel, sentences: Iterable[list[str]], oovs: OovCounter, oov_penalty: float, per_word: bool
) -> Iterator[Scored]:
    """OOVs are those of the network, even if an n-gram beside it knows them.

    With `per_word`, a sentence's log-probabilities add up to their mean per word.
    """
    for batch in _batches(sentences):
        symbols, log_probs, is_unknown, bounds, _ = model.score_sentences([model.start()] * len(batch), batch)
        is_oov = oovs.add(symbols, len(batch))
        if per_word:  # or the model with the smaller vocabulary, whose <unk> is likelier, would win on junk
            log_probs[is_unknown] = _UNKNOWN_LOG_PROB
        log_probs -= oov_penalty * is_oov
        for words, (start, stop) in zip(batch, pairwise(bounds.tolist()), strict=True):
            if per_word:
                log_probs[start:stop] /= count_words(model.units.clean(words)) + 1
            yield Scored(symbols[start:stop], log_probs[start:stop], is_oov[start:stop])


def _checked(line: object) -> str:
    if not isinstance(line, str):
        raise InputError(f"a line is {line!r:.60}; give each sentence as one string")
    return line


def _scored_lines(model: Model, request: LinesRequest, per_word: bool = False) -> Iterator[Scored]:
    scorer, oovs = _open(model, request)
    return _scored(
        scorer, map(split_words, map(_checked, request.lines)), oovs, request.oov_penalty, per_word
    )


@method_takes(LinesRequest)
def score_tokens(model: Model, request: LinesRequest) -> list[Scored]:
    """Return each line's symbols, with their natural log-probabilities."""
    return list(_scored_lines(model, request))


@method_takes(LineScoresRequest)
def score(model: Model, request: LineScoresRequest) -> list[float]:
    """Return each line's natural log-probability, `</s>` included, or its mean per word."""
    if model._ngram and not (request.ngram or request.oov_penalty or request.per_word):
        return model._ngram.score_lines(map(_checked, request.lines))  # Python's work on each word would show
    return [each.total for each in _scored_lines(model, request, request.per_word)]


@method_takes(ScoreRequest)
def score_file(model: Model, request: ScoreRequest) -> Iterator[ScoredLine]:
    """Yield each line's key and scores, as `nnlm score` prints them."""
    text, keys = Path(request.text), request.keys
    if str(text) != STDIN and not text.exists():
        raise InputError(f"{text} does not exist; check the path")
    scorer, oovs = _open(model, request)
    factor = (-1 if request.costs else 1) / (math.log(10) if request.log_base == "10" else 1)
    for lines in read_lines(text):
        rows = [row for row in map(split_words, lines) if row or not keys]  # a blank line has no key
        found = _scored(scorer, (row[keys:] for row in rows), oovs, request.oov_penalty, request.per_word)
        for row, scored in zip(rows, found, strict=True):
            scores = (factor * scored.log_probs).tolist() if request.per_token else [factor * scored.total]
            yield ScoredLine(row[0] if keys else None, scores)
    kind = "costs" if request.costs else "log-probabilities"
    kind = kind if request.normalized else f"unnormalized {kind}"
    log.info("the scores are %s%s, in base %s", kind, " per word" * request.per_word, request.log_base)
    oovs.report(display_name(text))
