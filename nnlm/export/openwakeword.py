"""A wake word's file for openWakeWord and Home Assistant: [1, window, 96] in, and one probability out."""

import ctypes
import logging
import math
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, final

import numpy as np
from scipy.special import logsumexp

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES, StreamSpec
from nnlm.data.speech.encoder import Encoder
from nnlm.data.speech.frontend import Frontend
from nnlm.errors import InputError, import_extra, option
from nnlm.export.labels import ChosenLabels, choose_labels
from nnlm.export.onnx.check import compare, open_session, own_outputs, run_by_position
from nnlm.export.onnx.model import OnnxJob
from nnlm.export.onnx.window import Window
from nnlm.export.tflite import UnknownOperator, from_onnx
from nnlm.files import format_suffix
from nnlm.network.checkpoint import Checkpoint
from nnlm.requests.inference import ExportRequest

_LONGEST_WINDOW = 80  # frames that pyopen-wakeword keeps; with more, it never answers
_FRAMES_AT_START = 42  # that openwakeword 0.6 has at its first call
_THRESHOLD = 0.5  # at which those programs fire by default
_WINDOWS_TO_CHECK = 32
_FAINTEST = 1e-30  # of the probabilities that float32 gives accurately

log = logging.getLogger(__name__)


@final
class WakeWordFile(NamedTuple):
    difference: float
    window: int  # frames
    delay: float  # seconds


def _encoder_of(job: OnnxJob) -> Encoder:
    spec = job.graph.framing
    frontend = Frontend.model_validate_json(spec.frontend or "{}")
    if frontend.encoder != "openwakeword":
        raise InputError(
            "openWakeWord gives a model its encoder's features, and this one reads others; "
            "train it on a corpus from `nnlm prepare audio --encoder openwakeword`"
        )
    if others := [name for name in job.interface.inputs if name != FEATURES]:
        raise InputError(f"openWakeWord gives a model only features, and this one also reads '{others[0]}'")
    if spec.subsample > 1:
        raise InputError(
            f"openWakeWord asks for a probability at every frame, and this model has data.subsample: "
            f"{spec.subsample}; train it without"
        )
    return Encoder(frontend)


def _shifts(job: OnnxJob, labels: ChosenLabels) -> HostArray:
    """Return what, added to the log-probabilities, moves the chosen labels' threshold to 0.5."""
    threshold = job.request.threshold or _THRESHOLD
    shifts = np.zeros(job.graph.nodes[labels.output].width)
    shifts[labels.columns] = math.log((1 - threshold) / threshold)
    return shifts


def _onnx_form(job: OnnxJob, window: Window, labels: ChosenLabels) -> bytes:
    main, log_probs = window.translate(job.checkpoint.parameters)
    shifts = _shifts(job, labels)
    chosen = np.isin(np.arange(len(shifts)), labels.columns).astype(float)
    shifted = main.op("Softmax", main.op("Add", main.op("Reshape", log_probs, [1, len(shifts)]), shifts))
    total = main.op("MatMul", shifted, chosen[:, None])
    main.output("probability", main.op("Min", total, 1.0), [1, 1])  # a sum may round up
    return main.finish({}, int8=False)


def _own_probabilities(job: OnnxJob, window: Window, labels: ChosenLabels, features: HostArray) -> HostArray:
    """Return what the file should give for each whole window."""
    (log_probs,) = own_outputs(job.runtime, [{FEATURES: features}], labels.output)
    scores = log_probs[window.past :][: len(features) - window.frames + 1] + _shifts(job, labels)
    return np.asarray(np.exp(logsumexp(scores[:, labels.columns], 1) - logsumexp(scores, 1)))


def _tflite_runtime() -> ModuleType:
    """pip installs pyopen-wakeword on any system, also where the library in it is built for another."""
    package = import_extra("pyopen_wakeword", "openwakeword")
    for library in Path(package.__file__ or "").parent.glob("lib/*tensorflowlite_c.*"):
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            raise InputError(
                f"a .tflite file is checked in pyopen-wakeword, whose library fails to load ({error}); "
                "it needs Linux with glibc 2.35, or macOS 15 on Apple silicon, so export on such a machine"
            ) from None
    return package


def _run_tflite(model: bytes, features: HostArray) -> list[float]:
    """pyopen-wakeword reads the window's length from the file, as it does for Home Assistant."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        path.write_bytes(model)
        with closing(_tflite_runtime().OpenWakeWord.from_model(path)) as runner:
            return [p for frame in features for p in runner.process_streaming(frame.reshape(1, 1, 1, -1))]


def _run_onnx(model: bytes, features: HostArray) -> list[float]:
    with open_session(model) as session:
        frames = session.get_inputs()[0].shape[1]
        windows = (features[None, at : at + frames] for at in range(len(features) - frames + 1))
        return [run_by_position(session, each)[0].item() for each in windows]


def _logarithms(probabilities: Iterable[float]) -> HostArray:
    """Most probabilities are near 0, where even a wrong file would differ little."""
    return np.log([[max(each, _FAINTEST)] for each in probabilities])


def export_openwakeword(checkpoint: Checkpoint, request: ExportRequest) -> WakeWordFile:
    job = OnnxJob(checkpoint, request)
    labels, encoder = choose_labels(job.graph, request), _encoder_of(job)
    window, seconds = Window(job.graph, labels.output), encoder.frontend.shift_seconds
    if window.frames > _LONGEST_WINDOW:
        raise InputError(
            f"the model hears {window.frames} frames, and openWakeWord keeps {_LONGEST_WINDOW} "
            f"({_LONGEST_WINDOW * seconds:g} s); train one with lower orders or fewer layers"
        )
    model, run, runner = _onnx_form(job, window, labels), _run_onnx, "onnxruntime"
    if format_suffix(Path(request.output)) != ".onnx":
        try:
            model, run, runner = from_onnx(model), _run_tflite, "pyopen-wakeword"
        except UnknownOperator as error:
            raise InputError(
                f"one of the model's layers needs ONNX's operator {error}, which nnlm cannot write as TFLite"
            ) from None

    # The check starts as a device's stream does, with a whole window of digital silence.
    silence = encoder.features(np.zeros(encoder.samples_of(window.frames), np.float32))
    noise = np.random.default_rng(0).standard_normal((window.frames + _WINDOWS_TO_CHECK, encoder.width))
    features = np.concatenate([silence, job.graph.framing.in_user_units(noise)], dtype=np.float32)
    expected, found = _own_probabilities(job, window, labels, features), run(model, features)
    difference = compare("log-probability", _logarithms(found), _logarithms(expected), StreamSpec(1))
    if found[0] >= _THRESHOLD:
        raise InputError(
            "the model fires on digital silence, with which a device starts every stream; "
            f"train it with such silence among the negatives, or raise {option('threshold')}"
        )

    job.write(model, difference, runner)
    if window.frames > _FRAMES_AT_START:
        log.warning(
            "the window of %d frames suits Home Assistant, but the package openwakeword 0.6 takes at most %d",
            *(window.frames, _FRAMES_AT_START),
        )
    return WakeWordFile(difference, window.frames, round((window.frames - 1 - window.past) * seconds, 6))
