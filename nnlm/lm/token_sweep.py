"""A language model's log-probability for each token of a corpus, for mixing with another model's."""

from collections.abc import Iterator
from typing import NamedTuple, final

from nnlm.backend.device import HostArray
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import NEXT, TOKENS
from nnlm.errors import InputError
from nnlm.metrics.evaluate import Evaluator
from nnlm.metrics.figures import Frames
from nnlm.runtime.outputs import Outputs
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.sweep import Mode


class Tokens(NamedTuple):
    """The real frames of one chunk."""

    frames: Frames
    log_probs: HostArray
    found: Outputs


@final
class TokenSweep:
    """`partner` names the other model, for a message."""

    def __init__(
        self,
        runtime: Runtime,
        corpus: Corpus,
        mode: Mode,
        partner: str,
        lanes: int | None = None,
        frames: int | None = None,
    ) -> None:
        self.output, self.corpus, self.mode = runtime.language_output(), corpus, mode
        self.ops = runtime.ops
        self.spec = runtime.graph.schema[TOKENS]
        self.examples = runtime.graph.examples(corpus)
        if self.examples.masks or runtime.graph.warmup:
            raise InputError(
                f"{corpus.path}: {partner} cannot be combined with masks or a warm-up; give plain text"
            )
        self._sweep = Evaluator(runtime, self.examples, mode, lanes, frames).sweep

    def __iter__(self) -> Iterator[Tokens]:
        for chunk, outputs in self._sweep:
            frames, found = Frames(chunk, chunk.mask), outputs[self.output]
            yield Tokens(frames, found.log_probs(frames.rows, frames.stream(NEXT)), found)
