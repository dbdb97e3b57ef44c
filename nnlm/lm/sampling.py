"""Sampling text from a language model."""

import logging
from collections.abc import Iterator

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.formats.text import END, split_words, without_markers
from nnlm.requests.inference import GenerateRequest
from nnlm.runtime.runtime import Runtime
from nnlm.runtime.stepping import State, step

log = logging.getLogger(__name__)


def draw(log_probs: HostArray, request: GenerateRequest, generator: np.random.Generator) -> int:
    """Temperature acts first, then top-k, then top-p on what is left. Temperature 0 takes the likeliest."""
    if not request.temperature:
        return int(log_probs.argmax())
    limited = request.top_k or request.top_p < 1
    order = np.argsort(-log_probs, kind="stable")[: request.top_k] if limited else np.arange(len(log_probs))
    totals = np.cumsum(np.exp((log_probs[order].astype(np.float64) - log_probs.max()) / request.temperature))
    kept = totals[np.searchsorted(totals, request.top_p * totals[-1])]
    return int(order[np.searchsorted(totals, generator.random() * kept, side="right")])


def generate(runtime: Runtime, streamed: bool, request: GenerateRequest) -> Iterator[str]:
    """Yield sentences without end, each starting with the prompt. A streamed model remembers those before.

    A backward model's sentences end with the prompt.
    """
    name, spec = runtime.language_output(), runtime.graph.schema[TOKENS]
    units, symbols, generator = spec.units, spec.vocabulary or [], np.random.default_rng(request.seed)
    in_order = slice(None, None, -1 if spec.backward else 1)
    opening, state = list(units.encode(without_markers(split_words(request.prompt))))[in_order], State()
    if unknown := sorted(set(opening).difference(symbols)):
        log.warning("the model reads these in the prompt as %s: %s", units.unknown, " ".join(unknown))
    while True:
        sentence, state = [END, *opening], state if streamed else State()
        unread = list(sentence)
        for _ in range(request.max_tokens):
            log_probs, state = step(runtime, {TOKENS: unread}, state, name)
            unread = [symbols[draw(log_probs[-1], request, generator)]]
            if unread == [END]:
                break
            sentence += unread
        else:
            _, state = step(runtime, {TOKENS: unread}, state, name)
        yield units.decode(sentence[1:][in_order])
