"""A model on a device. This is the Python API, and what the commands that use a model call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlm.api import evaluating, predicting, scoring
from nnlm.backend.device import HostArray
from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.errors import InputError, suggest
from nnlm.export.job import ExportReport, export_model
from nnlm.lm.base import LanguageModel
from nnlm.lm.ngram import Ngram, is_ngram_file
from nnlm.lm.sampling import generate
from nnlm.network.checkpoint import Checkpoint, checkpoint_path, load_model, save_model
from nnlm.outputs import note_input
from nnlm.requests.base import Name, method_takes
from nnlm.requests.inference import DetectRequest, ExportRequest, GenerateRequest
from nnlm.requests.searching import RescoreRequest
from nnlm.requests.shared import DeviceOptions
from nnlm.runtime import stepping
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State
from nnlm.training.gradient import Gradient, loss_and_gradient

if TYPE_CHECKING:
    from nnlm.api.opening import Data
    from nnlm.detection.report import DetectionReport
    from nnlm.search.tally import SearchReport
    from nnlm.training.run import TrainingReport


class Model:
    """A trained model.

    Its data is the path of a corpus, paths of text or speech, a dictionary with each stream's array or
    list of arrays, or sentences as in `{"tokens": ["a b", "c d"]}`.
    Threads that share a model take turns, since its calls work in the same buffers.
    """

    _ngram: Ngram | None = None  # in place of a network

    def __init__(self, checkpoint: Checkpoint, ops: Ops, path: Path, threads: int | None = None) -> None:
        self.config, self.graph, self.path = checkpoint.config, checkpoint.graph, path
        self._file = path.absolute()  # no output may replace it, wherever the program has moved since
        self._progress, self._threads = checkpoint.progress, threads
        self._parameters = checkpoint.place(ops)
        self.runtime = Runtime(self._parameters)
        self.training_report: TrainingReport | None = None  # of the run, if `nnlm.train` returned this
        self._language_models: dict[object, LanguageModel] = {}

    @property
    def _ops(self) -> Ops:
        return self.runtime.ops

    @property
    def _tokens(self) -> StreamSpec:
        """A language model's vocabulary and units. Any other model is refused."""
        self.runtime.language_output()
        return self.graph.schema[TOKENS]

    def _refuse_backward(self, use: str) -> None:
        if not self._ngram:
            self.runtime.refuse_backward(use)

    # These methods are written in their jobs' modules.
    score = scoring.score
    score_tokens = scoring.score_tokens
    score_file = scoring.score_file
    evaluate = evaluating.evaluate
    fit_ngram = evaluating.fit_ngram
    fit_cache = evaluating.fit_cache
    fit_dynamic = evaluating.fit_dynamic
    predict = predicting.predict
    write_predictions = predicting.write_predictions
    align = predicting.align

    @property
    def vocabulary(self) -> list[str] | None:
        """The symbols that the first output predicts, in the order of its columns, if they have names."""
        return self.graph.outputs[self._output_name(None)].symbols(self.graph.schema)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each parameter's name and shape, in the order of the flat vector."""
        return {name: spec.shape for name, spec in self.graph.parameters.items()}

    @property
    def parameters(self) -> HostArray:
        """A copy of all parameters as one flat vector. Assign to change them."""
        with self.runtime.ops.lock:
            return np.concatenate([values.ravel() for values in self._parameters.read().values()])

    @parameters.setter
    def parameters(self, values: ArrayLike) -> None:
        flat, specs = np.asarray(values), self.graph.parameters
        if flat.shape != (self.graph.parameter_count,):
            raise InputError(f"the model has {self.graph.parameter_count} parameters, not {flat.shape}")
        parts = np.split(flat, np.cumsum([spec.size for spec in specs.values()])[:-1])
        with self.runtime.ops.lock:
            self._parameters.write(dict(zip(specs, parts, strict=True)))

    def _checkpoint(self, destination: Name) -> Checkpoint:
        """Return the model with its current parameters, which must be fit to write."""
        with self.runtime.ops.lock:
            values = {name: value.astype(np.float32) for name, value in self._parameters.read().items()}
            progress = {**self._progress, "ln_z": self._parameters.ln_z}  # which new parameters outdate
        if broken := [name for name in values if not np.isfinite(values[name]).all()]:
            raise InputError(
                f"'{broken[0]}' is not finite, so {destination} would not load; give other parameters"
            )
        return Checkpoint(self.config, self.graph, values, progress)

    def save(self, path: Name) -> None:
        """Write a checkpoint with the current parameters, or safetensors if the suffix says so."""
        save_model(self._checkpoint(path), Path(path))

    @method_takes(ExportRequest)
    def export(self, request: ExportRequest) -> ExportReport:
        """Write the model with its current parameters for other programs, as `nnlm export` does."""
        note_input(self._file)
        return export_model(self._checkpoint(request.output), request)

    def _output_name(self, name: str | None) -> str:
        """Return this output's name once it is checked, or else the first's."""
        if name and name not in self.graph.outputs:
            raise InputError(f"the model has no output '{name}'; {suggest(name, self.graph.outputs)}")
        return name or next(iter(self.graph.outputs))

    def loss_and_gradient(self, data: Data) -> Gradient:
        """Return the training loss without dropout, and its gradients by untruncated BPTT."""
        with self.runtime.ops.lock, predicting.open_for(self, data) as corpus:
            return loss_and_gradient(self._parameters, corpus)

    @method_takes(RescoreRequest)
    def rescore(self, request: RescoreRequest) -> SearchReport:
        """Do what `nnlm rescore` does. The report's `best` has each utterance's words."""
        from nnlm.api.searching import rescore_with

        return rescore_with(self, request)

    @method_takes(RescoreRequest)
    def rescore_lattices(self, request: RescoreRequest) -> tuple[dict[str, str], SearchReport]:
        """Do what `rescore` does, and return each utterance's best words and the report."""
        report = self.rescore(**vars(request))
        return report.best, report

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
        with self.runtime.ops.lock:
            return stepping.step(self.runtime, streams, state or State(), self._output_name(output), final)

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
        with self.runtime.ops.lock:
            return stepping.step_many(self.runtime, symbols, states, targets, normalized)

    @method_takes(GenerateRequest)
    def generate(self, request: GenerateRequest) -> Iterator[str]:
        """Sample sentences, as `nnlm generate` prints them."""
        sentences = generate(self.runtime, self.config.training.mode == "streamed", request)
        return predicting.each_in_turn(islice(sentences, request.count), self.runtime.ops.lock)

    @method_takes(DetectRequest)
    def detect(self, request: DetectRequest) -> DetectionReport:
        """Find speech or keywords, as `nnlm detect` does. Without `output`, the report holds the events."""
        from nnlm.api.detector import detect

        return detect(self, request)


@final
class NgramModel(Model):
    """An ARPA file or a KenLM binary. It opens its device only for a network that is loaded beside it."""

    _ngram: Ngram

    def __init__(self, path: Path, open_ops: Callable[[], Ops], threads: int | None) -> None:
        self._ngram, self.path, self._file = Ngram(path), path, path.absolute()
        self._open_ops, self._threads = cache(open_ops), threads
        self.training_report, self._language_models = None, {}

    @property
    def _ops(self) -> Ops:
        return self._open_ops()

    @property
    def _tokens(self) -> StreamSpec:
        return self._ngram.spec

    @property
    def vocabulary(self) -> list[str] | None:
        return self._tokens.vocabulary

    def __getattr__(self, name: str) -> NoReturn:
        """Every job that needs a network starts by asking for one of these."""
        if name in ("config", "graph", "runtime"):
            raise InputError(
                f"{self.path} is an n-gram model, which serves only as the language model of eval, score, "
                "rescore and decode; give a network's checkpoint"
            )
        raise AttributeError(f"'Model' object has no attribute '{name}'")


def open_ops(device: str, threads: int | None, dtype: DTypeLike) -> Ops:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"dtype {dtype}: choose from float32, float64")
    DeviceOptions(device=device, threads=threads)  # checks them
    return Ops(open_device(device, threads), dtype)


def _load(path: Path, ops: Callable[[], Ops], threads: int | None) -> Model:
    if is_ngram_file(path := checkpoint_path(path)):
        return NgramModel(path, ops, threads)
    return Model(load_model(path), ops(), path, threads)


def load(
    checkpoint: Name, *, device: str = "auto", threads: int | None = None, dtype: DTypeLike = "float32"
) -> Model:
    """Load a checkpoint, a run folder, nnlm's own safetensors, an ARPA file or a KenLM binary."""
    DeviceOptions(device=device, threads=threads)  # checks them, though an n-gram opens no device
    return _load(Path(checkpoint), lambda: open_ops(device, threads, dtype), threads)


def load_quietly(checkpoint: Path) -> Model:
    """Load a model for a job that has no choice of device, and so logs none."""
    from nnlm.backend.cpu.device import CpuDevice

    return _load(checkpoint, lambda: Ops(CpuDevice(1)), None)


def load_beside(model: Model, other: Name | Model) -> Model:
    """Return a further model. One that is given by its path is loaded on the first one's device."""
    return other if isinstance(other, Model) else _load(Path(other), lambda: model._ops, model._threads)
