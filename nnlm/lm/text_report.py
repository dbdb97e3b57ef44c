"""What `eval` adds for language models: OOV lists, perplexity a word, and interpolation with an n-gram."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.aligned import AlignedExamples
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.data.text.vocabulary import Vocabulary
from nnlm.errors import InputError
from nnlm.lm.ngram import Ngram
from nnlm.lm.scoring import language_output
from nnlm.metrics.evaluate import Evaluator
from nnlm.metrics.figures import perplexity
from nnlm.metrics.oov import OovCounter


def report_oovs(corpus: Corpus, spec: StreamSpec, source: str) -> None:
    stream, counter = corpus.streams[TOKENS], OovCounter(spec)
    words = stream.vocabulary or []
    counts = np.zeros(len(words), np.int64)
    for block in stream.blocks():
        np.add.at(counts, block, 1)
    unknown = np.flatnonzero((Vocabulary(spec.vocabulary or ()).ids(words) < 0) & (counts > 0))
    counter.words = stream.frames
    counter.unknown.update({words[index]: int(counts[index]) for index in unknown})
    counter.report(source)


def per_word(corpus: Corpus, report: dict[str, Any]) -> dict[str, Any]:
    """For a corpus of characters or pieces. Like tokens, words include one `</s>` a sentence."""
    if "log_prob" not in report or not corpus.attributes.get("words", "").isdecimal():
        return {}
    words = int(corpus.attributes["words"]) + report["sequences"]
    return {"words": words, "perplexity_per_word": perplexity(report["log_prob"], words)}


def _sentences(corpus: Corpus) -> Iterator[list[str]]:
    stream = corpus.streams[TOKENS]
    words, ids = stream.vocabulary or [], (index for block in stream.blocks() for index in block.tolist())
    for length in filter(None, np.diff(stream.offsets).tolist()):
        yield [words[next(ids)] for _ in range(length)]


def plain_text(evaluator: Evaluator, corpus: Corpus, partner: str) -> tuple[str, AlignedExamples]:
    """The language output's name, and examples in which every token counts."""
    name, examples = language_output(evaluator.graph)[0], evaluator.graph.examples(corpus)
    if examples.masks or evaluator.graph.warmup:
        raise InputError(
            f"{corpus.path}: {partner} cannot be combined with masks or a warm-up; give plain text"
        )
    return name, examples


def both_models(evaluator: Evaluator, corpus: Corpus, ngram: Ngram) -> tuple[HostArray, HostArray, HostArray]:
    """For each token: the network's log-probability, the n-gram's, and whether it is OOV to the network."""
    name, examples = plain_text(evaluator, corpus, "an n-gram")
    total = int(examples.offsets[-1])
    neural, oov, done = np.empty(total), np.empty(total, bool), 0
    for chunk, found in evaluator.chunks(examples):
        if evaluator.mode == "streamed":  # one lane, in order
            frames, done = done + np.arange(chunk.advance[0]), done + int(chunk.advance[0])
        else:
            frames = (examples.offsets[chunk.sequence] + chunk.position)[chunk.mask]
        neural[frames], oov[frames] = (
            found[name]["log_prob"][chunk.mask.ravel()],
            chunk.streams["oov"][chunk.mask],
        )
    return neural, ngram.log_probs(_sentences(corpus)), oov


def interpolated(evaluator: Evaluator, corpus: Corpus, ngram: Ngram) -> dict[str, Any]:
    neural, counted, oov = both_models(evaluator, corpus, ngram)
    mixed = ngram.mix(neural, counted)
    return {
        "mode": evaluator.mode,
        "sequences": int(np.count_nonzero(np.diff(corpus.streams[TOKENS].offsets))),
        "tokens": len(mixed),
        "oov": int(oov.sum()),
        "log_prob": float(mixed.sum()),
        "perplexity": perplexity(mixed.sum(), len(mixed)),
        "perplexity_without_oov": perplexity(mixed[~oov].sum(), int((~oov).sum())),
        "ngram_weight": ngram.weight,
        "perplexity_neural": perplexity(neural.sum(), len(mixed)),
        "perplexity_ngram": perplexity(counted.sum(), len(mixed)),
    }
