"""Log-probabilities of sentences, each taken alone."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.codes import Summary
from nnlm.backend.device import HostArray
from nnlm.data.corpus.schema import TOKENS
from nnlm.data.text.sentences import SentenceExamples
from nnlm.data.text.units import Units
from nnlm.data.text.vocabulary import END, Vocabulary
from nnlm.errors import InputError
from nnlm.layers.buffers import Purpose
from nnlm.layers.softmax import TILE_CLASSES, Nce, SymbolOutput, log_partition, summarize
from nnlm.lm.ngram import Ngram
from nnlm.metrics.oov import OovCounter
from nnlm.network.graph import Graph
from nnlm.network.parameters import Parameters
from nnlm.runtime.runner import Runner

_BATCH_TOKENS = 50_000
_NORMALIZED_AT_ONCE = 512


class Scored(NamedTuple):
    """A sentence's symbols, `</s>` last, each with its natural log-probability and whether it is OOV."""

    symbols: list[str]
    log_probs: HostArray
    oov: HostArray

    @property
    def total(self) -> float:
        return float(self.log_probs.sum())


def language_output(graph: Graph) -> tuple[str, SymbolOutput]:
    for name, output in graph.outputs.items():
        reads_text_alone = graph.needs.inputs == [TOKENS] and not graph.needs.initial and not graph.target_lag
        if isinstance(output, SymbolOutput) and output.stream == TOKENS and reads_text_alone:
            return name, output
    raise InputError(
        "this needs a language model, which reads and predicts 'tokens' alone; use `nnlm predict`"
    )


def _first_with_same_history(following: HostArray, offsets: HostArray) -> HostArray:
    """For each frame, the first that comes after the same words. An n-best list has many such."""
    first, children = np.empty(len(following), np.int64), dict[tuple[int, int], int]()
    for start, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
        node = 0
        for frame, symbol in enumerate(following[start:stop].tolist(), start):
            first[frame] = node
            node = children.setdefault((node, symbol), frame + 1) if frame + 1 < stop else 0
    return first


@final
class _Hidden(Runner):
    purpose = Purpose.SCORE
    shows_progress = False


@final
class Scorer:
    """The network gives each frame's hidden vector. The sum over the vocabulary is made once a history."""

    def __init__(self, parameters: Parameters, normalized: bool = True, lanes: int | None = None) -> None:
        graph, ops = parameters.graph, parameters.ops
        self._name, self._output = language_output(graph)
        if not normalized and not isinstance(self._output, Nce):
            raise InputError("only an NCE model normalizes itself; leave out --unnormalized")
        spec = graph.schema[TOKENS]
        self.vocabulary, self.units = Vocabulary(spec.vocabulary or ()), Units(spec.frontend)
        self.oovs = OovCounter(spec)
        self._ops, self._normalized = ops, normalized
        self._runner = _Hidden(parameters, "unordered", lanes or 32, 32)
        table, bias = (
            parameters.view(graph.nodes[self._name].parameters[role]) for role in ("weight", "bias")
        )
        self._table, self._bias = ops.read(table), ops.read(bias)[:, 0]
        rows = _NORMALIZED_AT_ONCE
        self._hidden, self._summary = ops.zeros(rows, table.shape[1]), ops.zeros(rows, len(Summary))
        scratch = ops.zeros(rows, TILE_CLASSES), self._summary
        self._sums = {
            n: ops.record(partial(summarize, ops, self._hidden[:n], table, bias, *(a[:n] for a in scratch)))
            for n in ((rows // 16, rows) if normalized else ())
        }

    def score(
        self, sentences: Iterable[Sequence[str]], ngram: Ngram | None = None, oov_penalty: float = 0.0
    ) -> Iterator[Scored]:
        """Sentences are lists of words. `oov_penalty` is taken off each OOV's log-probability."""
        batch, tokens = [], 0
        for words in sentences:
            batch.append([*self.units.encode(words), END])
            tokens += len(batch[-1])
            if tokens >= _BATCH_TOKENS:
                yield from self._score_batch(batch, ngram, oov_penalty)
                batch, tokens = [], 0
        if batch:
            yield from self._score_batch(batch, ngram, oov_penalty)

    def _score_batch(
        self, batch: list[list[str]], ngram: Ngram | None, oov_penalty: float
    ) -> Iterator[Scored]:
        symbols = [symbol for sentence in batch for symbol in sentence]
        ids = self.vocabulary.ids(symbols)
        oov = ids < 0
        ids[oov] = self.vocabulary.unknown
        self.oovs.words += len(ids) - len(batch)
        self.oovs.unknown.update(symbols[index] for index in np.flatnonzero(oov).tolist())
        examples = SentenceExamples(ids, list(map(len, batch)))
        log_probs = self._log_probs(examples, ids)
        if ngram:
            log_probs = ngram.mix(log_probs, ngram.log_probs(sentence[:-1] for sentence in batch))
        log_probs -= oov_penalty * oov
        for sentence, start in zip(batch, examples.offsets.tolist(), strict=False):
            frames = slice(start, start + len(sentence))
            yield Scored(sentence, log_probs[frames], oov[frames])

    def _log_probs(self, examples: SentenceExamples, ids: HostArray) -> HostArray:
        scores, ln_z = np.empty(len(ids)), np.empty(len(ids))
        first = _first_with_same_history(ids, examples.offsets) if self._normalized else None
        waiting, vectors = np.empty(0, np.int64), self._table[:0]
        for chunk, found in self._runner.chunks(examples):
            frames = (examples.offsets[chunk.sequence] + chunk.position)[chunk.mask]
            hidden = found[self._name]["hidden"][chunk.mask.ravel()]
            scores[frames] = np.einsum("ij,ij->i", hidden, self._table[ids[frames]]) + self._bias[ids[frames]]
            if first is not None:
                new = first[frames] == frames
                waiting, vectors = np.append(waiting, frames[new]), np.concatenate([vectors, hidden[new]])
                whole = len(waiting) - len(waiting) % _NORMALIZED_AT_ONCE
                self._normalize(vectors[:whole], waiting[:whole], ln_z)
                waiting, vectors = waiting[whole:], vectors[whole:]
        if first is None:
            return scores - self._output.assumed_ln_z()
        self._normalize(vectors, waiting, ln_z)
        return np.asarray(scores - ln_z[first])

    def _normalize(self, vectors: HostArray, frames: HostArray, ln_z: HostArray) -> None:
        for start in range(0, len(frames), _NORMALIZED_AT_ONCE):
            part = slice(start, start + _NORMALIZED_AT_ONCE)
            count = len(frames[part])
            self._ops.write(self._hidden[:count], vectors[part])
            self._sums[min(size for size in self._sums if size >= count)]()
            ln_z[frames[part]] = log_partition(self._ops.read(self._summary[:count]))
