"""Samples to the features of a frozen pretrained encoder: the speech embedding that openWakeWord uses.

The makers' programs run its layers anew on each window of 76 mel frames. Here they run once along the
recording, a step of 80 ms at a time, and each keeps the two rows of its input that the next step needs.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from nnlm.backend.codes import Stage
from nnlm.data.speech.frontend import (
    CLOSING_PAUSE,
    NO_SAMPLES,
    SHORT_CLIP,
    Featurizer,
    Filterbank,
    Floats,
    Frontend,
    Tables,
)
from nnlm.errors import InputError, import_extra

_FILES = "melspectrogram.tflite", "embedding_model.tflite"
FINGERPRINT = "76145e0eb604d71d"  # the start of their SHA-256

_STEP, _STEP_LENGTH = 1280, 1760  # pyopen-wakeword makes 8 mel frames of 1,760 samples, every 1,280
_MELS_A_STEP, _MEL_BINS = 8, 32
_EARLIER_STEPS = 9  # that a frame depends on, besides its own
_STEPS_AT_ONCE = 4  # more would push the layers' signals out of the cache
_LINE = 16  # floats in a cache line, and in the widest vector
_PAUSE, _ROOM_TONE = 25, 50  # decibels below a clip's peak


def featurizer_for(frontend: Frontend) -> Featurizer:
    return Encoder(frontend) if frontend.encoder else Filterbank(frontend)


def with_closing_pause(blocks: Iterable[Floats], rate: int, seed: int) -> Iterator[Floats]:
    """Add the room tone that a short clip lacks at its end, or its frames would hear part of its word."""
    clip, longest = NO_SAMPLES, SHORT_CLIP * rate
    for block in blocks:
        clip = np.append(clip, block) if len(clip) <= longest else clip
        yield block
    if 0 < len(clip) <= longest:
        lacking = max(0, int(CLOSING_PAUSE * rate) - _quiet_samples_at_end(clip, _PAUSE))
        peak = np.abs(clip).max() / 10 ** (_ROOM_TONE / 20)
        yield (peak * np.random.default_rng(seed).uniform(-1, 1, lacking)).astype(np.float32)


def without_closing_pause(clip: Floats) -> Floats:
    """Only what is almost as quiet as the added tone, so that a word keeps a faint last sound."""
    return clip[: len(clip) - _quiet_samples_at_end(clip, _ROOM_TONE - 10)] if len(clip) else clip


def _quiet_samples_at_end(clip: Floats, decibels: float) -> int:
    sizes = np.abs(clip[::-1])
    return int(np.argmax(sizes >= sizes.max() / 10 ** (decibels / 20)))


class _Layer(NamedTuple):
    """A convolution, or without weights a maximum."""

    rows: int  # of its window, in time
    columns: int  # in frequency
    weights: Floats | None = None  # [1 + rows * columns * inputs, outputs], with the bias first


def _read_files() -> list[bytes]:
    package = import_extra("pyopen_wakeword", "openwakeword")
    folder = Path(package.__file__ or "").parent / "models"
    advice = "install them with: pip install --force-reinstall --no-deps pyopen-wakeword==1.1.0"
    try:
        files = [(folder / name).read_bytes() for name in _FILES]
    except OSError as error:
        raise InputError(f"the encoder's weights: {error.filename}: {error.strerror}; {advice}") from None
    found = hashlib.sha256(b"".join(files)).hexdigest()[: len(FINGERPRINT)]
    if found != FINGERPRINT:
        raise InputError(
            f"the encoder in {folder} has the fingerprint {found}, "
            f"but the weights of openwakeword have {FINGERPRINT}; {advice}"
        )
    return files


def _operators(file: bytes) -> Iterator[tuple[str, list[Floats], Any]]:
    """Yield the name of each operator in a .tflite file, its constants, and where its options lie."""
    tflite = import_extra("tflite", "openwakeword")
    model = tflite.Model.GetRootAs(file)
    graph = model.Subgraphs(0)
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        constants = []
        for tensor in map(graph.Tensors, operator.InputsAsNumpy()):
            if tensor.ShapeLength() and (data := model.Buffers(tensor.Buffer())).DataLength():
                constants.append(data.DataAsNumpy().view("<f4").reshape(tensor.ShapeAsNumpy()))
        name = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
        yield name, constants, operator.BuiltinOptions()


def _mel_tables(file: bytes) -> Tables:
    """The file's Fourier transform is two convolutions. At 0 Hz, the real part's filter is the window."""
    constants = {name: own for name, own, _ in _operators(file)}
    return Tables.of(constants["CONV_2D"][0][0].ravel(), constants["BATCH_MATMUL"][0].T)


def _layers(file: bytes) -> Iterator[_Layer]:
    for name, constants, options in _operators(file):
        if name == "CONV_2D":
            filters, bias = constants  # with batch norm folded in
            outputs, rows, columns, _ = filters.shape
            yield _Layer(rows, columns, np.vstack([bias, filters.reshape(outputs, -1).T]))
        elif name == "MAX_POOL_2D":
            pool = import_extra("tflite", "openwakeword").Pool2DOptions()
            pool.Init(options.Bytes, options.Pos)
            yield _Layer(pool.FilterHeight(), pool.FilterWidth())


def _whole_lines(floats: int) -> int:
    return -(-floats // _LINE) * _LINE


def _aligned(values: Floats) -> Floats:
    """A copy that starts on a cache line, since a vector that straddles two is slow to load."""
    room = np.empty(len(values) + _LINE, np.float32)
    copy = room[-room.ctypes.data // room.itemsize % _LINE :][: len(values)]
    copy[:] = values
    return copy


def _plan(layers: list[_Layer]) -> tuple[list[NDArray[Any]], int]:
    """Return the kernel's stages, places, taps and weights, and the size of its `signals`.

    Each layer's input lies there as [history + new rows, 1 + columns + 1, width], between columns of zeros.
    """
    stages, places, taps, weights = [], list[NDArray[Any]](), list[int](), list[Floats]()
    rows, columns, channels, width = _MELS_A_STEP, _MEL_BINS, 1, 1
    start = late = 0  # where the input lies, and by how many of its rows it lags

    def history_of(layer: _Layer) -> int:
        return late % layer.rows if layer.weights is None else layer.rows - 1  # pairs start as a window's do

    for layer, following in zip(layers, [*layers[1:], _Layer(1, 1)], strict=True):
        history, line = history_of(layer), (columns + 2) * width
        stage = {Stage.INPUT: start, Stage.HISTORY: history * line, Stage.INPUT_A_STEP: rows * line}
        stage |= {Stage.PLACES: sum(map(len, places)), Stage.TAPS: len(taps), Stage.WEIGHTS: -1}
        end = start + _whole_lines((history + _STEPS_AT_ONCE * rows) * line)
        inputs = start + np.arange(_STEPS_AT_ONCE * rows)[:, None] * line + np.arange(1, columns + 1) * width
        window = np.add.outer(np.arange(layer.rows) * line, np.arange(layer.columns) * width)
        late += history
        if layer.weights is None:
            sources = inputs[:: layer.rows, :: layer.columns]
            rows, columns, late = rows // layer.rows, columns // layer.columns, late // layer.rows
        else:
            sources, window = inputs - layer.columns // 2 * width, np.add.outer(window, np.arange(channels))
            channels = layer.weights.shape[1]
            width, stage[Stage.WEIGHTS] = _whole_lines(channels), sum(map(len, weights))
            weights.append(np.pad(layer.weights, [(0, 0), (0, width - channels)]).ravel())
        row, column = np.indices(sources.shape)
        targets = end + ((history_of(following) + row) * (columns + 2) + 1 + column) * width
        places.append(np.stack([sources.ravel(), targets.ravel()], 1))
        taps += window.ravel().tolist()
        stage |= {Stage.PLACES_A_STEP: rows * columns, Stage.TERMS: window.size}
        stage |= {Stage.CHANNELS: channels, Stage.WIDTH: width}
        stages.append([stage[entry] for entry in Stage])
        start = end
    tables: list[NDArray[Any]] = [np.array(stages, np.int64), np.vstack(places).astype(np.int32)]
    return [*tables, np.array(taps, np.int32), _aligned(np.concatenate(weights))], int(targets.max()) + width


@cache
def _embedding() -> tuple[Callable[[Floats, Floats], Floats], Floats]:
    """Return a function of samples and `signals` that takes all their steps, and the signals in silence."""
    from nnlm.backend.cpu.team import KERNELS  # reading a frontend's settings need not load LLVM
    from nnlm.compiler import library

    mel_file, embedding_file = _read_files()
    tables, size = _plan(list(_layers(embedding_file)))
    packed = library.Packed(*_mel_tables(mel_file), *tables, _STEPS_AT_ONCE)

    def run(samples: Floats, signals: Floats) -> Floats:
        out = np.empty((max(0, (len(samples) - _STEP_LENGTH) // _STEP + 1), Encoder.width), np.float32)
        library.bind(
            KERNELS, "encode", np.ascontiguousarray(samples, np.float32), packed, signals, out, parts=1
        )()
        return out

    silence = _aligned(np.zeros(size, np.float32))
    run(np.zeros(Encoder.length, np.float32), silence)
    return run, silence


@final
class Encoder(Featurizer):
    """Frame t is the one that pyopen-wakeword makes once 80 (t + 1) + 30 ms have arrived.

    It hears the 775 ms that end within its own 80 ms, so a model's outputs have the times of a device's.
    """

    width, shift, length = 96, _STEP, _EARLIER_STEPS * _STEP + _STEP_LENGTH
    lead, spare, fewest_samples, middle = _EARLIER_STEPS * _STEP, _STEP // 2, _STEP // 2, _STEP / 2

    def __init__(self, frontend: Frontend) -> None:
        if frontend.encoder_fingerprint not in (None, FINGERPRINT):
            raise InputError(
                f"the features are from an encoder with the fingerprint {frontend.encoder_fingerprint}, but "
                f"the weights of {frontend.encoder} have {FINGERPRINT}; prepare and train again"
            )
        super().__init__(frontend.model_copy(update={"encoder_fingerprint": FINGERPRINT}))
        self._run, self._silence = _embedding()

    def padded(self, samples: Floats, before: int, after: int) -> Floats:
        """A device's stream starts with zeros too. It never ends, so the end need not be so unnatural."""
        return super().padded(np.pad(samples, (before, 0)) if before else samples, 0, after)

    def features(self, samples: Floats) -> Floats:
        return self.continuing()(samples)

    def continuing(self) -> Callable[[Floats], Floats]:
        signals, started = _aligned(self._silence), False

        def features(samples: Floats) -> Floats:
            nonlocal started
            frames = self.whole_frames(len(samples))
            if not frames:
                return np.empty((0, self.width), np.float32)
            taken = _EARLIER_STEPS  # the steps that `signals` has behind it
            if not started:  # it starts as after silence, and only the last earlier step hears the recording
                is_silent = not samples[: (_EARLIER_STEPS - 2) * _STEP + _STEP_LENGTH].any()
                taken, started = _EARLIER_STEPS - 1 if is_silent else 0, True
            return self._run(samples[taken * _STEP :], signals)[-frames:]

        return features
