"""Running a network over a corpus. No sequence forks, so each lane's history is simply carried on."""

from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias, final

from nnlm.data.batching.aligned import longest_transcript
from nnlm.data.batching.chunker import Chunk, Chunker
from nnlm.data.batching.examples import Examples
from nnlm.errors import InputError
from nnlm.network.network import Network
from nnlm.network.parameters import Parameters
from nnlm.progress import ProgressBar
from nnlm.runtime.findings import Findings, OutputReader
from nnlm.runtime.overlap import with_lookahead

Mode: TypeAlias = Literal["unordered", "streamed"]

_LANES, _FEWEST_FRAMES = 16, 32
_SLAB_BYTES = 1 << 20


@final
class Sweep:
    """Gives each chunk with each output's findings. It is planned once, and can be iterated many times.

    Streamed data is read on one lane, so that nothing depends on where lanes would start. Without `frames`,
    a chunk has about `rows` in all its lanes. With `whole`, or a bidirectional model, it has whole sequences.
    """

    def __init__(
        self,
        parameters: Parameters,
        examples: Examples,
        mode: Mode,
        lanes: int | None = None,
        frames: int | None = None,
        *,
        rows: int = 512,
        whole: bool = False,
        progress: bool = True,
    ) -> None:
        self.graph, self.examples, self.mode = parameters.graph, examples, mode
        self._progress, self._total = progress, int(examples.offsets[-1])
        lanes = 1 if mode == "streamed" else lanes or _LANES
        if whole or self.graph.latency is None:
            if mode == "streamed":
                raise InputError("this model needs whole sequences, so it cannot run in mode 'streamed'")
            frames, self._lookahead = None, 0
        else:
            self._lookahead = self.graph.lookahead
            frames = frames or max(1, min(rows, _FEWEST_FRAMES), rows // lanes, 4 * self._lookahead)
            frames = min(frames, max(_FEWEST_FRAMES, self._total))
        self._chunker = Chunker(
            examples, lanes=lanes, frames=frames, mode=mode, seed=None, slab_bytes=_SLAB_BYTES
        )
        frames = self._chunker.frames + self._lookahead
        self.network = network = Network(parameters, frames, lanes, labels=longest_transcript(examples))
        self._step = network.program(network.forward, network.carry)
        self.readers = {name: OutputReader(network, name) for name in self.graph.outputs}

    def chunks(self) -> Iterator[Chunk]:
        return self._chunker.epoch(0)

    def __iter__(self) -> Iterator[tuple[Chunk, Mapping[str, Findings]]]:
        hidden = None if self._progress else True  # None shows the bar on a terminal only
        bar = ProgressBar(total=self._total, unit="frame", unit_scale=True, disable=hidden, leave=False)
        with bar:
            for chunk, longer in with_lookahead(self.chunks(), self._lookahead):
                self.network.load(longer)
                self._step()
                rows = chunk.position.size
                yield chunk, {name: Findings(reader, rows) for name, reader in self.readers.items()}
                bar.update(int(chunk.advance.sum()))
