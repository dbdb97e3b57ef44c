"""A model on a device. This is the Python API, and what the commands that use a model call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, final

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnlm.api import evaluating, predicting, scoring
from nnlm.backend.device import HostArray
from nnlm.backend.ops import Ops
from nnlm.backend.select import open_device
from nnlm.errors import InputError, suggest
from nnlm.export.job import ExportReport, export_model
from nnlm.lm.base import LanguageModel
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


@final
class Model:
    """A trained model.

    Its data is the path of a corpus, paths of text or speech, a dictionary with each stream's array or
    list of arrays, or sentences as in `{"tokens": ["a b", "c d"]}`.
    Threads that share a model take turns, since its calls work in the same buffers.
    """

    def __init__(self, checkpoint: Checkpoint, ops: Ops, path: Path, threads: int | None = None) -> None:
        self.config, self.graph, self.path = checkpoint.config, checkpoint.graph, path
        self._file = path.absolute()  # no output may replace it, wherever the program has moved since
        self._progress, self._threads = checkpoint.progress, threads
        self._parameters = checkpoint.place(ops)
        self.runtime = Runtime(self._parameters)
        self.training_report: TrainingReport | None = None  # of the run, if `nnlm.train` returned this
        self._language_models: dict[object, LanguageModel] = {}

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
    write_word_times = predicting.write_word_times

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
        from nnlm.api.searching import rescore

        return rescore(self, request)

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


def open_ops(device: str, threads: int | None, dtype: DTypeLike) -> Ops:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"dtype {dtype}: choose from float32, float64")
    DeviceOptions(device=device, threads=threads)  # checks them
    return Ops(open_device(device, threads), dtype)


def load(
    checkpoint: Name, *, device: str = "auto", threads: int | None = None, dtype: DTypeLike = "float32"
) -> Model:
    """Load a trained model from a checkpoint, a run folder or nnlm's own safetensors."""
    path = checkpoint_path(Path(checkpoint))
    return Model(load_model(path), open_ops(device, threads, dtype), path, threads)


def load_quietly(checkpoint: Path) -> Model:
    """Load a model for a job that has no choice of device, and so logs none."""
    from nnlm.backend.cpu.device import CpuDevice

    path = checkpoint_path(checkpoint)
    return Model(load_model(path), Ops(CpuDevice(1)), path)


def load_beside(model: Model, other: Name | Model) -> Model:
    """Return a further model. One that is given by its path is loaded on the first one's device."""
    if isinstance(other, Model):
        return other
    path = checkpoint_path(Path(other))
    return Model(load_model(path), model.runtime.ops, path, model._threads)
