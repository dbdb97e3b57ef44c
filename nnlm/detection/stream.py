"""From a caller's samples to features, probabilities and events, a block at a time."""

import zlib
from collections.abc import Callable
from typing import TypeAlias, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import FEATURES
from nnlm.data.speech.extraction import LOUDEST
from nnlm.data.speech.frontend import INT16_SCALE, NO_SAMPLES, Featurizer, Floats, Frontend, SampleStream
from nnlm.data.speech.sound import RATES
from nnlm.detection.events import Event, EventFinder
from nnlm.errors import InputError, option, suggest
from nnlm.formats.pcm import PcmDecoder
from nnlm.formats.text import as_one_word
from nnlm.layers.output import Task
from nnlm.network.graph import Graph
from nnlm.requests.inference import EventOptions
from nnlm.runtime.live import LiveStream

_Bytes: TypeAlias = bytes | bytearray | memoryview
Samples: TypeAlias = ArrayLike | _Bytes

WITHOUT_LABELS = Task.TEXT, Task.TRANSCRIPT, Task.VALUES
_BLOCK_SECONDS = 5  # more at once would only take more memory


@final
class DetectorOutput:
    """The first of a model's outputs that has the background among its labels. `where` names the model."""

    def __init__(self, graph: Graph, where: object, options: EventOptions) -> None:
        background, frame_shift = as_one_word(str(options.background)), options.frame_shift
        self.name, symbols = _output_with(background, graph, where)
        if set(symbols) == {background}:
            raise InputError(f"{where} knows only '{background}'; train it on data with other labels too")
        self.merged = _merged_labels(options, symbols, background)
        columns: dict[str, list[int]] = {}
        for column, symbol in enumerate(symbols):
            if (label := self.merged.get(symbol, symbol)) != background:
                columns.setdefault(label, []).append(column)
        if not columns:
            raise InputError(f"{option('merge_labels')} leaves only '{background}'; keep a label to detect")
        self.labels, self._columns = list(columns), np.concatenate(list(columns.values()))
        self._firsts = np.cumsum([0, *map(len, columns.values())])[:-1]  # each label's first, among those
        self.spec = graph.framing
        # There is no frontend if nnlm did not make the model's features.
        self.frontend = Frontend.model_validate_json(self.spec.frontend) if self.spec.frontend else None
        stated = self.frontend.frame_shift if self.frontend and self.frontend.sample_rate else None
        if stated and frame_shift not in (None, stated):
            apart = f"the model's features are {stated:g} ms apart"
            raise InputError(f"{option('frame_shift', frame_shift)}: {apart}; leave it out")
        self.shift = Frontend.input_shift(self.spec.frontend, None if stated else frame_shift)

    def probabilities(self, log_probs: HostArray) -> HostArray:
        """Return the probabilities of the labels, as [frames, labels]."""
        probabilities: HostArray = np.exp(log_probs.take(self._columns, 1).astype(np.float64))
        if len(self._columns) > len(self.labels):  # one output's labels exclude each other, and so add up
            probabilities = np.minimum(np.add.reduceat(probabilities, self._firsts, 1), 1)
        return probabilities


def _merged_labels(options: EventOptions, symbols: list[str], background: str) -> dict[str, str]:
    """Return the label that each merged symbol becomes."""
    merged: dict[str, str] = {}
    groups = [(as_one_word(name), list(map(as_one_word, members))) for name, members in options.merges()]
    labels = [symbol for symbol in symbols if symbol != background]
    for name, members in sorted(groups, key=lambda group: not group[1]):
        for label in members or [each for each in labels if each not in merged]:
            if label not in labels:
                raise InputError(
                    f"{option('merge_labels')}: the model detects no '{label}'; {suggest(label, labels):.200}"
                )
            if merged.setdefault(label, name) != name:
                raise InputError(f"{option('merge_labels')} takes '{label}' as two labels; choose one")
        if name in labels:
            merged.setdefault(name, name)
    return merged


def _output_with(background: str, graph: Graph, where: object) -> tuple[str, list[str]]:
    """Return the output's name and its symbols."""
    labelling = [name for name in graph.outputs if graph.task(name) not in WITHOUT_LABELS]
    if not labelling or FEATURES not in graph.needs.inputs:
        raise InputError(
            f"{where} is no detector: that reads features, and has a softmax over labels; "
            "train one on a corpus from `nnlm prepare audio --regions`"
        )
    known = []
    for name in labelling:
        output = graph.outputs[name]
        symbols = list(map(as_one_word, output.symbols(graph.schema) or graph.schema[output.stream].symbols))
        if background in symbols:
            return name, symbols
        known += symbols
    raise InputError(
        f"{where} has no label '{background}'; name the one that means nothing is heard with "
        f"{option('background')}; {suggest(background, known):.200}"
    )


@final
class AudioInput:
    """It checks a caller's samples, and makes them ready for the featurizer as `prepare audio` would."""

    def __init__(self, featurizer: Featurizer, rate: int, key: str) -> None:
        if np.ndim(rate) or rate not in RATES:
            raise InputError(
                f"the sample rate is {rate!r:.40}; give whole hertz from {RATES[0]} to {RATES[-1]}"
            )
        self._decoder, self._block_samples = PcmDecoder(), _BLOCK_SECONDS * int(rate)
        self._rate, self._samples = int(rate), 0
        self._stream = SampleStream(featurizer, int(rate), zlib.crc32(key.encode()))

    @property
    def seconds(self) -> float:
        return self._samples / self._rate

    def feed(self, samples: Samples, take: Callable[[Floats], HostArray]) -> HostArray:
        """Return what `take` makes of the frames' samples. Samples that are refused leave no trace."""
        values, most = self._checked(samples), self._block_samples
        self._samples += len(values)
        if len(values) <= most:
            return take(self._framed(values))
        return np.concatenate(
            [take(self._framed(values[at : at + most])) for at in range(0, len(values), most)]
        )

    def _framed(self, values: HostArray) -> Floats:
        block = np.ascontiguousarray(values, np.float32)
        if values.dtype.kind != "f":
            block /= INT16_SCALE
        return self._stream.feed(block)

    def finish(self) -> Floats:
        return self._stream.feed(NO_SAMPLES, last=True)

    def _checked(self, samples: Samples) -> NDArray[np.int16] | NDArray[np.floating]:
        if isinstance(samples, memoryview) and samples.format not in ("B", "b", "c"):
            samples = np.asarray(samples)
        if isinstance(samples, _Bytes):
            return self._decoder.decode(bytes(samples))
        if self._decoder.left_over:
            raise InputError("the last bytes ended in the middle of a sample; give the rest of it first")
        values = np.asarray(samples)
        if values.ndim == 2 and values.shape[1] == 1:  # as sound cards' libraries give one channel
            values = values[:, 0]
        if values.ndim != 1 or not (values.dtype.kind == "f" or values.dtype.str[1:] == "i2"):
            raise InputError(
                "samples are one channel of int16 or of floats, or bytes of 16-bit PCM, "
                f"not {values.dtype} {values.shape}"
            )
        if values.dtype.kind == "f" and len(values):
            sizes = np.abs(values)
            if not (peak := sizes.item(sizes.argmax())) <= LOUDEST:  # `max` would take three times as long
                raise InputError(
                    f"a sample is {peak:g}; floats are within ±1, so divide 16-bit ones by 32768"
                )
        return values


@final
class DetectorStream:
    """How the samples are cut does not change the result, and memory does not grow with their number."""

    def __init__(
        self, audio: AudioInput, network: LiveStream, output: DetectorOutput, finder: EventFinder
    ) -> None:
        self._audio, self._network, self._output, self._finder = audio, network, output, finder
        self.block = finder.feed(np.empty((0, len(output.labels))), 0.0, last=False)  # of the last call

    @property
    def probabilities(self) -> HostArray:
        """[frames, labels] of the frames that the last call decided."""
        return self.block.probabilities

    @property
    def ongoing(self) -> list[Event]:
        """The events that have begun and are sure to count, as far as they have got."""
        return [] if self.block.last else self._finder.ongoing(self.block.seconds)

    @property
    def settled(self) -> float:
        """No event that is still to come starts before so many seconds, so earlier samples may go."""
        return self._finder.settled()

    def feed(self, samples: Samples) -> list[Event]:
        """Take the next samples, and return the events that are now certain."""
        if self.block.last:
            raise InputError("this stream is finished; start another with detector.stream()")
        return self._find(self._audio.feed(samples, self._network.feed), last=False)

    def finish(self) -> list[Event]:
        """The audio ends here. Return the last events."""
        if self.block.last:
            return []
        log_probs = self._network.feed(self._audio.finish()), self._network.finish()
        return self._find(np.concatenate(log_probs), last=True)

    def _find(self, log_probs: HostArray, last: bool) -> list[Event]:
        seconds = self._network.received * self._output.shift
        length = self._audio.seconds if last else None
        self.block = self._finder.feed(self._output.probabilities(log_probs), seconds, last, length)
        return self.block.events
