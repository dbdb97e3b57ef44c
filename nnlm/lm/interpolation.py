"""The perplexity of a network mixed with an n-gram."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS
from nnlm.lm.ngram import Ngram
from nnlm.lm.token_sweep import TokenSweep
from nnlm.metrics.figures import perplexity
from nnlm.metrics.reports import Evaluation, Headline, MixtureReport


class BothModels(NamedTuple):
    """An entry for each token of a corpus."""

    neural: HostArray  # log-probabilities
    ngram: HostArray
    oov: HostArray  # to the network


def _sentences(corpus: Corpus) -> Iterator[list[str]]:
    stream = corpus.streams[TOKENS]
    words, ids = stream.vocabulary or [], (index for block in stream.blocks() for index in block.tolist())
    for length in filter(None, np.diff(stream.offsets).tolist()):
        yield [words[next(ids)] for _ in range(length)]


def both_models(sweep: TokenSweep, ngram: Ngram) -> BothModels:
    offsets = sweep.examples.offsets
    neural, oov, done = np.empty(offsets[-1]), np.empty(offsets[-1], bool), 0
    for frames, log_probs, _ in sweep:
        if sweep.mode == "streamed":  # one lane, in order
            places = done + np.arange(len(log_probs))
        else:
            places = offsets[frames.sequence] + frames.position
        neural[places], oov[places] = log_probs, frames.stream("oov")
        done += len(places)
    return BothModels(neural, ngram.log_probs(_sentences(sweep.corpus)), oov)


def interpolated(sweep: TokenSweep, ngram: Ngram) -> Evaluation:
    neural, counted, oov = both_models(sweep, ngram)
    mixed = ngram.mix(neural, counted)
    report = MixtureReport(
        tokens=len(mixed),
        oov=int(oov.sum()),
        log_prob=float(mixed.sum()),
        perplexity=perplexity(mixed.sum(), len(mixed)),
        perplexity_without_oov=perplexity(mixed[~oov].sum(), int((~oov).sum())),
        ngram_weight=ngram.weight,
        perplexity_neural=perplexity(neural.sum(), len(mixed)),
        perplexity_ngram=perplexity(counted.sum(), len(mixed)),
    )
    sequences = int(np.count_nonzero(np.diff(sweep.examples.offsets)))
    return Evaluation(
        {sweep.output: report}, Headline("perplexity", report.perplexity), sweep.mode, sequences
    )
