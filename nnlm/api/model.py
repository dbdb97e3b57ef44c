"""A model on a device. This is the Python API, and what the commands that use a model call."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial, wraps
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlm.api.scoring import Scored, ScoredLine, score_file, score_lines
from nnlm.backend.device import HostArray
from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import FEATURES, TOKENS
from nnlm.errors import InputError, option, suggest
from nnlm.export.job import ExportReport, export_model
from nnlm.formats.ctm import CtmWord, ctm_lines
from nnlm.formats.text import display_name
from nnlm.lm.base import LanguageModel
from nnlm.lm.cache import Cache
from nnlm.lm.dynamic import Dynamic, DynamicEvaluator
from nnlm.lm.interpolation import JointVocabulary, fitted_weight, interpolated
from nnlm.lm.network import NetworkModel
from nnlm.lm.ngram import Ngram
from nnlm.lm.sampling import Sampling, generate
from nnlm.metrics.errors import ErrorRules
from nnlm.metrics.evaluate import Evaluator, TokenSweep, evaluation_lanes, with_oov_penalty, with_per_word
from nnlm.metrics.oov import report_oovs
from nnlm.metrics.reports import EvaluationReport
from nnlm.network.checkpoint import Checkpoint, checkpoint_path
from nnlm.network.model_files import load_model, save_model
from nnlm.outputs import check_suffix, note_input, open_output
from nnlm.requests.base import Name, Names, as_paths, method_takes
from nnlm.requests.inference import (
    DetectRequest,
    EvaluateRequest,
    ExportRequest,
    GenerateRequest,
    PredictArraysRequest,
    PredictionOptions,
    PredictRequest,
    SweepOptions,
)
from nnlm.requests.searching import (
    AlignRequest,
    LinesRequest,
    RescoreRequest,
    ScoreRequest,
    WordTimesRequest,
)
from nnlm.requests.shared import NgramOptions, SpeechOptions
from nnlm.runtime import stepping
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State
from nnlm.runtime.sweep import Mode, Prediction, at_input_rate, predictions
from nnlm.training.gradient import Gradient, loss_and_gradient

if TYPE_CHECKING:  # it brings in every reader of data, which scoring does not need
    from nnlm.api.opening import Data
    from nnlm.detection.report import DetectionReport
    from nnlm.lm.dynamic import DynamicEvaluator
    from nnlm.search.tally import SearchReport
    from nnlm.training.run import TrainingReport

log = logging.getLogger(__name__)

_HELD_VALUES = 1 << 22  # about the most outputs in a chunk, or waiting for an earlier sequence to end
_ROWS = 512
_NO_OPTIONS = PredictionOptions()

T = TypeVar("T")
Settings = TypeVar("Settings", Cache, Dynamic)
Method = TypeVar("Method", bound=Callable[..., Any])


def in_turn(method: Method) -> Method:
    """Threads that share a model take turns at this method, since its calls work in the same buffers."""

    @wraps(method)
    def locked(model: Model, *arguments: object, **keywords: object) -> object:
        with model.runtime.ops.lock:
            return method(model, *arguments, **keywords)

    return cast(Method, locked)


def each_in_turn(items: Iterator[T], lock: AbstractContextManager[object]) -> Iterator[T]:
    """Hold the lock for each item, and not between items, which the caller may never ask for."""
    while True:
        with lock:
            item = next(items, None)
        if item is None:
            return
        yield item


def _copy_with(settings: Settings, **changes: float | None) -> Settings:
    """Return a copy that has those of the changes that are given."""
    given: dict[str, Any] = {name: value for name, value in changes.items() if value is not None}
    return replace(settings, **given)


@final
class Model:
    """A trained model.

    Its data is the path of a corpus, paths of text or speech, a dictionary with each stream's array or
    list of arrays, or sentences as in `{"tokens": ["a b", "c d"]}`.
    """

    def __init__(self, checkpoint: Checkpoint, ops: Ops, path: Path, threads: int | None = None) -> None:
        self.config, self.graph, self.path = checkpoint.config, checkpoint.graph, path
        self._progress, self._threads = checkpoint.progress, threads
        self._parameters = checkpoint.place(ops)
        self.runtime = Runtime(self._parameters)
        self.training_report: TrainingReport | None = None  # of the run, if `nnlm.train` returned this
        self._last_language_model: tuple[object, LanguageModel | None] = None, None

    @property
    def vocabulary(self) -> list[str] | None:
        """The symbols that the first output predicts, in the order of its columns, if they have names."""
        return self.graph.outputs[self._output_name(None)].symbols(self.graph.schema)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's name and shape, in the order of the flat vector."""
        return {name: spec.shape for name, spec in self.graph.parameters.items()}

    @property
    @in_turn
    def parameters(self) -> HostArray:
        """A copy of all parameters as one flat vector. Assign to change them."""
        return np.concatenate([values.ravel() for values in self._parameters.read().values()])

    @parameters.setter
    @in_turn
    def parameters(self, values: ArrayLike) -> None:
        flat, specs = np.asarray(values), self.graph.parameters
        if flat.shape != (self.graph.parameter_count,):
            raise InputError(f"the model has {self.graph.parameter_count} parameters, not {flat.shape}")
        parts = np.split(flat, np.cumsum([spec.size for spec in specs.values()])[:-1])
        self._parameters.write(dict(zip(specs, parts, strict=True)))

    @in_turn
    def _checkpoint(self, destination: Name) -> Checkpoint:
        """The model with its current parameters, which must be fit to write."""
        values = {name: value.astype(np.float32) for name, value in self._parameters.read().items()}
        if broken := [name for name in values if not np.isfinite(values[name]).all()]:
            raise InputError(
                f"'{broken[0]}' is not finite, so {destination} would not load; give other parameters"
            )
        progress = {**self._progress, "ln_z": self._parameters.ln_z}  # which new parameters outdate
        return Checkpoint(self.config, self.graph, values, progress)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a checkpoint with the current parameters, or safetensors if the suffix says so."""
        save_model(self._checkpoint(path), Path(path))

    @method_takes(ExportRequest)
    def export(self, request: ExportRequest) -> ExportReport:
        """Write the model with its current parameters for other programs, as `nnlm export` does."""
        note_input(self.path)
        return export_model(self._checkpoint(request.output), request)

    def _output_name(self, name: str | None) -> str:
        """Return this output's name once it is checked, or else the first's."""
        if name and name not in self.graph.outputs:
            raise InputError(f"the model has no output '{name}'; {suggest(name, self.graph.outputs)}")
        return name or next(iter(self.graph.outputs))

    def open(
        self,
        data: Data,
        options: SpeechOptions = _NO_OPTIONS,
        *,
        references: Names = (),
        folder_labels: bool = False,
        with_targets: bool = False,
        threads: int | None = None,
    ) -> AbstractContextManager[Corpus]:
        """Open data as a corpus. Recordings become features, and words symbols, as the model's own did.

        Speech gets its targets from `references` or `folder_labels`. Without those it gets none, unless
        `with_targets` asks for the ones that a manifest holds.
        """
        from nnlm.api.opening import Opener

        return Opener(
            self.graph, threads or self._threads, options, as_paths(references), folder_labels, with_targets
        ).open(data)

    @in_turn
    def loss_and_gradient(self, data: Data) -> Gradient:
        """Return the training loss without dropout, and its gradients by untruncated BPTT."""
        with self.open(data) as corpus:
            return loss_and_gradient(self._parameters, corpus)

    @method_takes(EvaluateRequest)
    @in_turn
    def evaluate(self, request: EvaluateRequest) -> EvaluationReport:
        """Measure the model as `nnlm eval` does: on the data or, without any, on the run's validation set."""
        graph, rules = self.graph, ErrorRules(request)
        if not rules.is_plain and not graph.needs.transcripts:
            raise InputError(
                f"{option('error_unit')}, {option('ignore')} and {option('fold_case')} are for transcripts, "
                "and this model has no ctc output"
            )
        if request.oov_penalty and TOKENS not in graph.needs.targets:
            raise InputError(f"{option('oov_penalty')} is for language models; leave it out")
        runtime, mode, frames = self._runtime_for(request), self._mode(request.mode), request.chunk_size
        with self._evaluation_data(request) as (name, corpus):
            examples = runtime.graph.examples(corpus)
            lanes = min(request.batch_size or evaluation_lanes(runtime.graph, examples), corpus.sequences)
            # Fitting may take minutes, so it waits until the data has been read.
            ngram = self.open_ngram(request, mode)
            cache, dynamic = self._open_cache(request), self._open_dynamic(request)
            if TOKENS in graph.needs.targets:
                report_oovs(corpus, graph.schema[TOKENS], display_name(Path(name)) if name else "the data")
            cached = cache and cache.report(TokenSweep(self.runtime, corpus, mode, "a cache", 1, frames))
            learned = dynamic and self._dynamic_evaluator(corpus, mode).report(dynamic)
            if ngram:
                evaluation = interpolated(
                    TokenSweep(runtime, corpus, mode, "an n-gram", lanes, frames), ngram
                )
            else:
                evaluation = Evaluator(runtime, examples, mode, lanes, frames, rules).evaluate()
            evaluation = with_oov_penalty(
                replace(evaluation, cache=cached, dynamic=learned), request.oov_penalty
            )
            return EvaluationReport(**vars(with_per_word(evaluation, corpus)), data=name)

    @in_turn
    def fit_ngram(self, ngram: Ngram, data: Data, *, mode: Mode | None = None) -> float:
        """Set the n-gram's weight to what gives this held-out text the lowest perplexity, and return it."""
        with self.open(data) as corpus:
            ngram.weight = fitted_weight(
                TokenSweep(self.runtime, corpus, self._mode(mode), "an n-gram"), ngram
            )
        return ngram.weight

    def open_ngram(self, request: NgramOptions, mode: Mode | None) -> Ngram | None:
        """Open the n-gram that a request mixes with this model, with its weight given or fitted."""
        given = request.ngram
        if given is None:
            return None
        self.runtime.language_output()  # refuse any other model before a long load
        ngram = copy(Ngram.of(given, request.ngram_weight, request.ngram_unk))  # fitting changes its weight
        if not isinstance(given, Ngram):
            JointVocabulary(self.graph.schema[TOKENS], ngram).warn_of_mismatch()
        if request.ngram_fit is not None:
            log.info("n-gram weight: %.4f", self.fit_ngram(ngram, request.ngram_fit, mode=mode))
        return ngram

    @in_turn
    def fit_cache(self, cache: Cache, data: Data, *, mode: Mode | None = None) -> None:
        """Set the cache's weight and sharpness to what gives this held-out text the lowest perplexity."""
        with self.open(data) as corpus:
            cache.fit(TokenSweep(self.runtime, corpus, self._mode(mode), "a cache", lanes=1))

    @in_turn
    def fit_dynamic(self, dynamic: Dynamic, data: Data, *, mode: Mode | None = None) -> None:
        """Set the rate and decay to what gives the start of this held-out text the lowest perplexity."""
        with self.open(data) as corpus:
            self._dynamic_evaluator(corpus, self._mode(mode)).fit(dynamic)

    def _dynamic_evaluator(self, corpus: Corpus, mode: Mode) -> DynamicEvaluator:
        output, examples = self.runtime.language_output(), self.graph.examples(corpus)
        if examples.masks or self.graph.warmup or self.graph.latency != 0:
            raise InputError("dynamic evaluation cannot be combined with masks, a warm-up or lookahead")
        return DynamicEvaluator(self._parameters, output, examples, mode)

    def _open_cache(self, request: EvaluateRequest) -> Cache | None:
        if request.cache is None:
            return None
        given = request.cache if isinstance(request.cache, Cache) else Cache(request.cache)
        cache = _copy_with(given, weight=request.cache_weight, sharpness=request.cache_sharpness)
        if request.cache_fit is not None:
            self.fit_cache(cache, request.cache_fit, mode=request.mode)
            log.info("cache weight: %.4f, sharpness: %g", cache.weight, cache.sharpness)
        return cache

    def _open_dynamic(self, request: EvaluateRequest) -> Dynamic | None:
        if not request.dynamic and request.dynamic_fit is None:
            return None
        given = request.dynamic if isinstance(request.dynamic, Dynamic) else Dynamic()
        dynamic = _copy_with(
            given, rate=request.dynamic_rate, decay=request.dynamic_decay, segment=request.dynamic_segment
        )
        if request.dynamic_fit is not None:
            self.fit_dynamic(dynamic, request.dynamic_fit, mode=request.mode)
            fitted = (option(f"dynamic_{name}", value) for name, value in vars(dynamic).items())
            log.info("fitted: %s %s", option("dynamic", True), " ".join(fitted))
        return dynamic

    def load_beside(self, other: Name | Model) -> Model:
        """Another model. One that is given by its path is loaded on this one's device."""
        if isinstance(other, Model):
            return other
        path = checkpoint_path(Path(other))
        return Model(load_model(path), self.runtime.ops, path, self._threads)

    def language_model(
        self, normalized: bool = True, ngram: Ngram | None = None, lanes: int | None = None
    ) -> LanguageModel:
        """This model as the searches use it, alone or mixed with an n-gram."""
        key = normalized, lanes, ngram and (ngram, ngram.weight, ngram.unknown)
        last_key, found = self._last_language_model
        if key != last_key or found is None:  # making one takes time in proportion to the vocabulary
            streamed = self.config.training.mode == "streamed"
            found = NetworkModel(self.runtime, str(self.path), normalized, streamed, lanes)
            if ngram:
                found = JointVocabulary(self.graph.schema[TOKENS], ngram).mixture(found)
            self._last_language_model = key, found
        return found

    @method_takes(LinesRequest)
    def score_tokens(self, request: LinesRequest) -> list[Scored]:
        """Each line's symbols, with their natural log-probabilities."""
        return score_lines(self, request)

    @method_takes(LinesRequest)
    def score(self, request: LinesRequest) -> list[float]:
        """Each line's natural log-probability, `</s>` included."""
        return [each.total for each in score_lines(self, request)]

    @method_takes(ScoreRequest)
    def score_file(self, request: ScoreRequest) -> Iterator[ScoredLine]:
        """Each line's key and scores, as `nnlm score` prints them."""
        return score_file(self, request)

    @method_takes(RescoreRequest)
    def rescore(self, request: RescoreRequest) -> SearchReport:
        """Do what `nnlm rescore` does. The report's `best` has each utterance's words."""
        from nnlm.api.searching import rescore

        return rescore(self, request)

    @method_takes(RescoreRequest)
    def rescore_lattices(self, request: RescoreRequest) -> tuple[dict[str, str], SearchReport]:
        """The same, with each utterance's best words before the report."""
        report = self.rescore(**vars(request))
        return report.best, report

    @in_turn
    def step(
        self,
        inputs: ArrayLike | Mapping[str, ArrayLike],
        state: State | None = None,
        *,
        final: bool = False,
        output: str | None = None,
    ) -> tuple[HostArray, State]:
        """Feed the next frames of one sequence: symbols, features, or several streams by name.

        Returns [frames, width] of outputs, and the state to go on from. A model that looks ahead answers that
        many frames late, and gives the rest when `final` says that the sequence has ended.
        """
        streams = inputs if isinstance(inputs, Mapping) else {self.runtime.inputs.streams[0]: inputs}
        return stepping.step(self.runtime, streams, state or State(), self._output_name(output), final)

    @in_turn
    def step_many(
        self,
        symbols: ArrayLike,
        states: Sequence[State | None],
        targets: ArrayLike | None = None,
        normalized: bool = True,
    ) -> tuple[HostArray, list[State]]:
        """Feed a language model one symbol for each of n states, where None is the start.

        Returns the log-probabilities of the next symbol, and the n new states. They are [n, vocabulary] or,
        for `targets` of [n, k] ids, [n, k]. Without `normalized`, an NCE model computes no other symbol's.
        """
        return stepping.step_many(self.runtime, symbols, states, targets, normalized)

    @method_takes(GenerateRequest)
    def generate(self, request: GenerateRequest) -> Iterator[str]:
        """Sample sentences, as `nnlm generate` prints them."""
        sampling = Sampling(request.temperature, request.top_k, request.top_p)
        streamed = self.config.training.mode == "streamed"
        sentences = generate(
            self.runtime, streamed, request.prompt, sampling, request.seed, request.max_tokens
        )
        return each_in_turn(islice(sentences, request.count), self.runtime.ops.lock)

    @method_takes(PredictArraysRequest)
    def predict(self, request: PredictArraysRequest) -> list[HostArray]:
        """Return an array [frames, width] for each sequence, of the first output or of the one named."""
        name = self._output_name(request.output)
        with self.open(request.data, request) as corpus:
            sequences: list[list[HostArray]] = [[] for _ in range(corpus.sequences)]
            for piece in self.predictions(corpus, request, output=name):
                sequences[piece.sequence].append(piece.outputs[name])
        return [np.concatenate(pieces) for pieces in sequences]

    @method_takes(PredictRequest)
    def write_predictions(self, request: PredictRequest) -> None:
        """Write the outputs to a file, as `nnlm predict` does."""
        from nnlm.export.predictions import PredictionWriter

        note_input(self.path)
        writer = PredictionWriter(self.graph, request)
        if request.probabilities and writer.holds_one_output:
            raise InputError(f"{option('probabilities')} does not apply to the format {writer.format}")
        name = self._output_name(request.layer)
        with self.open(request.data, request) as corpus:
            pieces = self.predictions(corpus, request, output=name if writer.holds_one_output else None)
            writer.write(pieces, corpus.keys(), name)

    @method_takes(DetectRequest)
    def detect(self, request: DetectRequest) -> DetectionReport:
        """Find speech or keywords, as `nnlm detect` does. Without `output`, the report holds the events."""
        from nnlm.api.detector import detect

        return detect(self, request)

    @method_takes(WordTimesRequest)
    def align(self, request: WordTimesRequest) -> Iterator[tuple[str, list[CtmWord]]]:
        """Each utterance's key, and its transcript's words with their times."""
        return self._word_times(request)

    @method_takes(AlignRequest)
    def write_word_times(self, request: AlignRequest) -> None:
        """Write the same as CTM, as `nnlm align` does."""
        note_input(self.path)
        check_suffix(output := Path(request.output), "CTM", ".ctm", ".txt")
        with open_output(output, request.allow_pipes) as file:
            for key, words in self._word_times(request):
                file.write(ctm_lines(key, words, request.channel).encode())

    def _word_times(self, request: WordTimesRequest) -> Iterator[tuple[str, list[CtmWord]]]:
        from nnlm.search.align import align, ctc_output, frame_seconds

        name, seconds = ctc_output(self.graph), frame_seconds(self.graph, request.frame_shift)
        with self.open(request.data, request, references=request.references, with_targets=True) as corpus:
            yield from align(
                self.graph, corpus, self.predictions(corpus, output=name), seconds, request.skip_bad
            )

    @in_turn
    def predictions(
        self,
        corpus: Corpus,
        options: PredictionOptions = _NO_OPTIONS,
        *,
        output: str | None = None,
        mode: Mode | None = None,
    ) -> Iterator[Prediction]:
        """Predict one output, or all, for what `open` gave. They come in pieces, so memory is bounded."""
        lanes = min(options.batch_size or self._prediction_lanes(corpus), corpus.sequences)
        runtime = self._runtime_for(options)
        names = [self._output_name(output)] if output else list(self.graph.outputs)
        rows = min(_ROWS, _HELD_VALUES // sum(self.graph.nodes[name].width for name in names))
        examples = runtime.graph.examples(corpus, scoring=False)
        sweep = runtime.sweep(examples, self._mode(mode), lanes, options.chunk_size, rows=rows)
        pieces = predictions(sweep, names)
        if options.input_rate and (every := self.graph.framing.subsample) > 1:
            pieces = at_input_rate(pieces, every, np.diff(corpus.streams[FEATURES].offsets))
        if options.probabilities:
            pieces = map(self._exponentiated, pieces)
        return each_in_turn(pieces, runtime.ops.lock)

    def _exponentiated(self, piece: Prediction) -> Prediction:
        graph = self.graph
        classes = [name for name in piece.outputs if graph.schema[graph.outputs[name].stream].symbolic]
        return piece._replace(outputs=piece.outputs | {name: np.exp(piece.outputs[name]) for name in classes})

    def _prediction_lanes(self, corpus: Corpus) -> int:
        """Lanes finish out of turn, and pay only where frames must run one at a time."""
        graph = self.graph
        recurrent = any(node.layer.own_history for node in graph.nodes.values())
        if graph.latency is None or not (recurrent or any(stage.loop for stage in graph.stages)):
            return 1
        longest = max(int(np.diff(stream.offsets).max(initial=1)) for stream in corpus.streams.values())
        width = sum(graph.nodes[name].width for name in graph.outputs)
        return min(16, 1 + _HELD_VALUES // (longest * width))

    def _mode(self, mode: Mode | None) -> Mode:
        if mode not in (None, "unordered", "streamed"):
            raise InputError(f"mode '{mode}': choose from unordered, streamed")
        return mode or self.config.training.mode

    def _runtime_for(self, options: SweepOptions) -> Runtime:
        if not options.closed_loop:
            return self.runtime
        usual = max(self.graph.warmup, self.graph.target_lag)
        return Runtime(self._parameters, usual if options.warmup is None else options.warmup)

    @contextmanager
    def _evaluation_data(self, request: EvaluateRequest) -> Iterator[tuple[str | None, Corpus]]:
        """Open the request's data, or else the validation set, and give its path too."""
        from nnlm.api.opening import name_of

        open_data = partial(
            self.open,
            options=request,
            references=request.references,
            folder_labels=request.folder_labels,
            with_targets=True,
        )
        if (data := request.data) is not None:
            with open_data(data) as corpus:
                yield None if isinstance(data, Mapping) else name_of(data), corpus
            return
        # The run folder's own copy comes first, since the original may be on another machine.
        split = self.config.data.validated_key
        original, digest = self.config.data.paths[split], self._progress.get("digests", {}).get(split)
        copies = [self.path.parent / "data" / f"{split}.h5"] if digest else []
        # A saved model has only the file's name, and without a digest any file of that name would pass.
        originals = [original] if digest or original.is_absolute() else []
        for path in filter(Path.exists, (*copies, *originals)):
            with open_data(path) as corpus:
                if not self.config.data.valid and "valid" not in corpus.streams:
                    raise InputError(f"{self.path} has no validation data; give DATA")
                if digest is None or corpus.digest() == digest:  # an untrained model has no digests
                    yield str(original), corpus
                    return
        if not original.is_absolute():
            raise InputError(f"{self.path} does not say where its validation set, {original}, is; give DATA")
        if original.exists():
            raise InputError(
                f"{original} has changed since it was this model's validation set; name it as DATA"
            )
        raise InputError(f"the run's validation set, {original}, is no longer there; give DATA")


def open_ops(device: str, threads: int | None, dtype: DTypeLike) -> Ops:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"dtype {dtype}: choose from float32, float64")
    return Ops(open_device(device, threads), dtype)


def load(
    checkpoint: str | PathLike[str],
    *,
    device: str = "auto",
    threads: int | None = None,
    dtype: DTypeLike = "float32",
) -> Model:
    """Load a trained model from a checkpoint, a run folder or nnlm's own safetensors."""
    path = checkpoint_path(Path(checkpoint))
    return Model(load_model(path), open_ops(device, threads, dtype), path, threads)


def load_quietly(checkpoint: Path) -> Model:
    """Load a model for a job that has no choice of device, and so logs none."""
    from nnlm.backend.cpu.device import CpuDevice

    path = checkpoint_path(checkpoint)
    return Model(load_model(path), Ops(CpuDevice(1)), path)
