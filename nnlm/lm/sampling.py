"""Sampling text from a language model."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.formats.text import END, split_words, without_markers
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State, step

log = logging.getLogger(__name__)


@final
@dataclass(frozen=True)
class Sampling:
    """Temperature acts first, then top-k, then top-p on what is left. Temperature 0 takes the likeliest."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def draw(self, log_probs: HostArray, generator: np.random.Generator) -> int:
        if not self.temperature:
            return int(log_probs.argmax())
        limited = self.top_k or self.top_p < 1
        order = np.argsort(-log_probs, kind="stable")[: self.top_k] if limited else np.arange(len(log_probs))
        totals = np.cumsum(np.exp((log_probs[order].astype(np.float64) - log_probs.max()) / self.temperature))
        kept = totals[np.searchsorted(totals, self.top_p * totals[-1])]
        return int(order[np.searchsorted(totals, generator.random() * kept, side="right")])


def generate(
    runtime: Runtime, streamed: bool, prompt: str, sampling: Sampling, seed: int | None, max_tokens: int
) -> Iterator[str]:
    """Yield sentences without end, each starting with the prompt. A streamed model remembers those before.

    A backward model's sentences end with the prompt.
    """
    name, spec = runtime.language_output(), runtime.graph.schema[TOKENS]
    units, symbols, generator = spec.units, spec.vocabulary or [], np.random.default_rng(seed)
    in_order = slice(None, None, -1 if spec.backward else 1)
    opening, state = list(units.encode(without_markers(split_words(prompt))))[in_order], State()
    if unknown := sorted(set(opening).difference(symbols)):
        log.warning("the model reads these in the prompt as %s: %s", units.unknown, " ".join(unknown))
    while True:
        sentence, state = [END, *opening], state if streamed else State()
        unread = list(sentence)
        for _ in range(max_tokens):
            log_probs, state = step(runtime, {TOKENS: unread}, state, name)
            unread = [symbols[sampling.draw(log_probs[-1], generator)]]
            if unread == [END]:
                break
            sentence += unread
        else:
            _, state = step(runtime, {TOKENS: unread}, state, name)
        yield units.decode(sentence[1:][in_order])
