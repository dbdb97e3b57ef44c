"""Measuring a model, alone or with an n-gram, a cache or dynamic evaluation, and fitting those three."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nnlm.api.predicting import open_for, runtime_for
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.errors import InputError, option
from nnlm.formats.text import display_name
from nnlm.lm.cache import Cache
from nnlm.lm.dynamic import Dynamic, DynamicEvaluator
from nnlm.lm.interpolation import JointVocabulary, NgramSweep, evaluated_alone, fitted_weight, interpolated
from nnlm.lm.ngram import Ngram
from nnlm.metrics.errors import ErrorRules
from nnlm.metrics.evaluate import Evaluator, TokenSweep, evaluation_lanes, with_oov_penalty, with_per_word
from nnlm.metrics.oov import report_oovs
from nnlm.metrics.reports import Evaluation, EvaluationReport
from nnlm.requests.base import method_takes
from nnlm.requests.inference import EvaluateRequest
from nnlm.requests.shared import NgramOptions
from nnlm.runtime.sweep import Mode, default_mode

if TYPE_CHECKING:
    from nnlm.api.model import Model
    from nnlm.api.opening import Data

log = logging.getLogger(__name__)

CacheOrDynamic = TypeVar("CacheOrDynamic", Cache, Dynamic)

_FOR_NGRAMS = "data", "mode", "oov_penalty", "batch_size", "chunk_size"  # the last two change no figure


@method_takes(EvaluateRequest)
def evaluate(model: Model, request: EvaluateRequest) -> EvaluationReport:
    """Measure the model as `nnlm eval` does: on the data or, without any, on the run's validation set."""
    if model._ngram:
        return _evaluate_ngram(model, request)
    graph, rules = model.graph, ErrorRules(request)
    if not rules.is_plain and not graph.needs.transcripts:
        raise InputError(
            f"{option('error_unit')}, {option('ignore')}, {option('ignore_punctuation')} and "
            f"{option('fold_case')} are for transcripts, "
            "and this model has no ctc output"
        )
    if request.oov_penalty and TOKENS not in graph.needs.targets:
        raise InputError(f"{option('oov_penalty')} is for language models; leave it out")
    with model.runtime.ops.lock, _evaluation_data(model, request) as (name, corpus):
        mode = request.mode or default_mode(model.config.training.mode, graph, corpus)
        runtime, frames = runtime_for(model, request), request.chunk_size
        examples = runtime.graph.examples(corpus)
        lanes = min(request.batch_size or evaluation_lanes(runtime.graph, examples), corpus.sequences)
        # Fitting may take minutes, so it waits until the data has been read.
        ngram = open_ngram(model, request, mode)
        cache, dynamic = _open_cache(model, request), _open_dynamic(model, request)
        if TOKENS in graph.needs.targets:
            report_oovs(corpus, graph.schema[TOKENS], display_name(Path(name)) if name else "the data")
        cached = cache and cache.report(TokenSweep(model.runtime, corpus, mode, "a cache", 1, frames))
        learned = dynamic and _dynamic_evaluator(model, corpus, mode).report(dynamic)
        if ngram:
            evaluation = interpolated(TokenSweep(runtime, corpus, mode, "an n-gram", lanes, frames), ngram)
        else:
            evaluation = Evaluator(runtime, examples, mode, lanes, frames, rules).evaluate()
        evaluation = replace(evaluation, cache=cached, dynamic=learned)
        return _report(evaluation, request, corpus, name)


def _report(
    evaluation: Evaluation, request: EvaluateRequest, corpus: Corpus, name: str | None
) -> EvaluationReport:
    evaluation = with_oov_penalty(evaluation, request.oov_penalty)
    return EvaluationReport(**vars(with_per_word(evaluation, corpus)), data=name)


def _evaluate_ngram(model: Model, request: EvaluateRequest) -> EvaluationReport:
    from nnlm.api.opening import name_of

    for name in filter(request.is_given, request.options()):
        if name not in _FOR_NGRAMS and name not in NgramOptions.options():
            raise InputError(f"{option(name)} is for networks, and {model.path} is an n-gram; leave it out")
    if (data := request.data) is None:
        raise InputError(f"{model.path} is an n-gram, which has no validation set of its own; give DATA")
    path = None if isinstance(data, Mapping) else name_of(data)
    with _token_sweep(model, data, request.mode) as sweep:
        assert isinstance(sweep, NgramSweep)
        other = open_ngram(model, request, request.mode)
        report_oovs(sweep.corpus, sweep.spec, display_name(Path(path)) if path else "the data")
        evaluation = interpolated(sweep, other) if other else evaluated_alone(sweep)
        return _report(evaluation, request, sweep.corpus, path)


@contextmanager
def _token_sweep(model: Model, data: Data, mode: Mode | None) -> Iterator[TokenSweep | NgramSweep]:
    """Open a text for a language model of either kind."""
    from nnlm.api.opening import open_text

    if not model._ngram:
        with model.runtime.ops.lock, open_for(model, data) as corpus:
            yield TokenSweep(model.runtime, corpus, _mode(model, mode), "an n-gram")
        return
    if mode not in (None, "unordered"):
        raise InputError(f"an n-gram takes each sentence alone; leave out {option('mode', mode)}")
    with open_text(data, model._ngram.units, model._threads) as corpus:
        yield NgramSweep(model._ngram, corpus)


@contextmanager
def _evaluation_data(model: Model, request: EvaluateRequest) -> Iterator[tuple[str | None, Corpus]]:
    """Open the request's data, or else the validation set, and give its path too."""
    from nnlm.api.opening import name_of

    def open_data(data: Data) -> AbstractContextManager[Corpus]:
        return open_for(model, data, request, request.references, request.folder_labels, with_targets=True)

    if (data := request.data) is not None:
        with open_data(data) as corpus:
            yield None if isinstance(data, Mapping) else name_of(data), corpus
        return
    # The run folder's own copy comes first, since the original may be on another machine.
    split = model.config.data.validated_key
    original, digest = model.config.data.paths[split], model._progress.get("digests", {}).get(split)
    copies = [model.path.parent / "data" / f"{split}.h5"] if digest else []
    # A saved model has only the file's name, and without a digest any file of that name would pass.
    originals = [original] if digest or original.is_absolute() else []
    for path in filter(Path.exists, (*copies, *originals)):
        with open_data(path) as corpus:
            if not model.config.data.valid and "valid" not in corpus.streams:
                raise InputError(f"{model.path} has no validation data; give DATA")
            if digest is None or corpus.digest() == digest:  # an untrained model has no digests
                yield str(original), corpus
                return
    if not original.is_absolute():
        raise InputError(f"{model.path} does not say where its validation set, {original}, is; give DATA")
    if original.exists():
        raise InputError(f"{original} has changed since it was this model's validation set; name it as DATA")
    raise InputError(f"the run's validation set, {original}, is no longer there; give DATA")


def _mode(model: Model, mode: Mode | None) -> Mode:
    if mode not in (None, "unordered", "streamed"):
        raise InputError(f"mode '{mode}': choose from unordered, streamed")
    return mode or model.config.training.mode


def fit_ngram(model: Model, ngram: Ngram, data: Data, *, mode: Mode | None = None) -> float:
    """Set the n-gram's weight to what gives this held-out text the lowest perplexity, and return it."""
    with _token_sweep(model, data, mode) as sweep:
        ngram.weight = fitted_weight(sweep, ngram)
    return ngram.weight


def open_ngram(model: Model, request: NgramOptions, mode: Mode | None) -> Ngram | None:
    """Open the n-gram that a request mixes with this model, with its weight given or fitted."""
    given = request.ngram
    if given is None:
        return None
    tokens = model._tokens  # refuses any other model before a long load
    ngram = Ngram.of(given, request.ngram_weight, request.ngram_unk)
    if not isinstance(given, Ngram):
        JointVocabulary(tokens, ngram).warn_of_mismatch()
    if request.ngram_fit is not None:
        log.info("n-gram weight: %.4f", fit_ngram(model, ngram, request.ngram_fit, mode=mode))
    return ngram


def fit_cache(model: Model, cache: Cache, data: Data, *, mode: Mode | None = None) -> None:
    """Set the cache's weight and sharpness to what gives this held-out text the lowest perplexity."""
    with model.runtime.ops.lock, open_for(model, data) as corpus:
        cache.fit(TokenSweep(model.runtime, corpus, _mode(model, mode), "a cache", lanes=1))


def _copy_with(settings: CacheOrDynamic, **changes: float | None) -> CacheOrDynamic:
    """Return a copy that has those of the changes that are given."""
    given: dict[str, Any] = {name: value for name, value in changes.items() if value is not None}
    return replace(settings, **given)


def _open_cache(model: Model, request: EvaluateRequest) -> Cache | None:
    if request.cache is None:
        return None
    given = request.cache if isinstance(request.cache, Cache) else Cache(request.cache)
    cache = _copy_with(given, weight=request.cache_weight, sharpness=request.cache_sharpness)
    if request.cache_fit is not None:
        fit_cache(model, cache, request.cache_fit, mode=request.mode)
        log.info("cache weight: %.4f, sharpness: %g", cache.weight, cache.sharpness)
    return cache


def fit_dynamic(model: Model, dynamic: Dynamic, data: Data, *, mode: Mode | None = None) -> None:
    """Set the rate and decay to what gives the start of this held-out text the lowest perplexity."""
    with model.runtime.ops.lock, open_for(model, data) as corpus:
        _dynamic_evaluator(model, corpus, _mode(model, mode)).fit(dynamic)


def _open_dynamic(model: Model, request: EvaluateRequest) -> Dynamic | None:
    if not request.dynamic and request.dynamic_fit is None:
        return None
    given = request.dynamic if isinstance(request.dynamic, Dynamic) else Dynamic()
    dynamic = _copy_with(
        given, rate=request.dynamic_rate, decay=request.dynamic_decay, segment=request.dynamic_segment
    )
    if request.dynamic_fit is not None:
        fit_dynamic(model, dynamic, request.dynamic_fit, mode=request.mode)
        fitted = (option(f"dynamic_{name}", value) for name, value in vars(dynamic).items())
        log.info("fitted: %s %s", option("dynamic", True), " ".join(fitted))
    return dynamic


def _dynamic_evaluator(model: Model, corpus: Corpus, mode: Mode) -> DynamicEvaluator:
    output, examples = model.runtime.language_output(), model.graph.examples(corpus)
    if examples.masks or model.graph.warmup or model.graph.latency != 0:
        raise InputError("dynamic evaluation cannot be combined with masks, a warm-up or lookahead")
    return DynamicEvaluator(model._parameters, output, examples, mode)
