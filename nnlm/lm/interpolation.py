"""Mixing a network with an n-gram, over all the words that either knows.

To one model, `<unk>` stands for the words that only the other knows, and for those that neither does. Its
probability is shared equally among the former and one `<unk>` for the latter, so each model sums to one.
"""

import logging
import math
from collections.abc import Iterator, Sequence, Set
from itertools import islice
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import TOKENS, StreamSpec
from nnlm.errors import InputError, option
from nnlm.formats.arpa import NEVER
from nnlm.formats.text import END, START, UNKNOWN
from nnlm.lm.base import LanguageModel, sentence_tree
from nnlm.lm.mixture import Component, Mixture, best_weight, mix
from nnlm.lm.ngram import Ngram
from nnlm.metrics.evaluate import TokenSweep
from nnlm.metrics.figures import perplexity
from nnlm.metrics.reports import Evaluation, Headline, MixtureReport

log = logging.getLogger(__name__)

_SENTENCES_AT_ONCE = 2000
_MUCH = 0.25  # of the network's training text


class BothModels(NamedTuple):
    """An entry for each token."""

    neural: HostArray  # log-probabilities, over the joint vocabulary
    ngram: HostArray
    ngram_oov: HostArray

    def mixed(self, weight: float) -> HostArray:
        return mix(self.neural, self.ngram, weight)


def _are_characters(words: Set[str]) -> bool:
    """Nearly all, apart from tags such as <space>."""
    return 10 * sum(len(word) > 1 and word[0] not in "<[" for word in words) < len(words)


@final
class JointVocabulary:
    def __init__(self, spec: StreamSpec, ngram: Ngram) -> None:
        if spec.backward:
            raise InputError(
                "an n-gram reads from left to right, so it cannot be mixed with a model trained with "
                "data.reverse; mix it with a forward model"
            )
        self._spec, self._ngram = spec, ngram
        self._unknown = spec.units.unknown
        # The n-gram may have a word of its own for the network's unknown one.
        named = self._unknown if ngram.unknown == UNKNOWN else ngram.unknown
        self._counterpart = named if named in ngram.symbols else UNKNOWN
        self._network_words = set(spec.text_vocabulary.words) - {self._unknown}
        self._ngram_words = ngram.symbols - {self._counterpart}
        self._network_sharers = 1 + len(self._ngram_words - self._network_words)
        self._ngram_sharers = 1 + len(self._network_words - self._ngram_words - {START})
        unknown = [
            word in self._network_words and word not in self._ngram_words for word in spec.vocabulary or []
        ]
        self._lacking = 0.0 if spec.counts is None else spec.counts[unknown].sum() / spec.counts.sum()
        if self._differs_in_kind():
            raise InputError(
                f"{ngram.path} has another letter case or other units than the network, whose units are "
                f"{spec.units.kind}; make the n-gram from text in the network's case and units"
            )

    def _differs_in_kind(self) -> bool:
        """A small n-gram also lacks much of the training text, but its own words are the network's."""
        is_foreign = 2 * len(self._ngram_words - self._network_words) > len(self._ngram_words)
        is_spelled, spells = _are_characters(self._network_words), _are_characters(self._ngram_words)
        if self._spec.units.kind != "words" and is_foreign and not spells:
            return True  # an n-gram of words may well list every letter too
        return self._lacking > _MUCH and (is_foreign or (spells and not is_spelled))

    def warn_of_mismatch(self) -> None:
        """Of n-grams that mix rightly, but can add little."""
        if self._lacking > _MUCH:
            log.warning(
                "the n-gram does not know %.0f%% of the network's training text; give %s",
                100 * self._lacking,
                option("ngram_fit"),
            )
        if self._ngram.is_closed and self._counterpart == UNKNOWN:
            log.warning(
                "%s has no %s, so a word that it lacks gets only the network's share of the probability",
                self._ngram.path,
                UNKNOWN,
            )

    def _ngram_component(self) -> Component:
        shared = math.log(self._ngram_sharers)

        def unknown_cost(word: str) -> float:
            """A word list may give the network a `<s>` to predict, which an n-gram never does."""
            return -math.log(10) * NEVER if word == START and START in self._network_words else shared

        spellings = {self._unknown: self._counterpart, START: UNKNOWN}
        return Component(self._ngram, self._ngram.weight, unknown_cost, spellings)

    def mixture(self, network: LanguageModel) -> Mixture:
        shared = math.log(self._network_sharers)
        own = Component(network, 1 - self._ngram.weight, lambda _: shared)
        return Mixture([own, self._ngram_component()], network.units)

    def both_models(self, sentences: Iterator[Sequence[str]], neural: HostArray) -> BothModels:
        """`neural` has the network's own log-probabilities of the sentences' words, each then its `</s>`."""
        component, counted, network_oov, ngram_oov = self._ngram_component(), [], [], []
        while batch := [[*words, END] for words in islice(sentences, _SENTENCES_AT_ONCE)]:
            tree, path = sentence_tree([self._ngram.start()] * len(batch), batch)
            places = np.array(path) - len(tree.roots)
            counted.append(component.score(tree)[0][places])
            network_oov.append(np.array([word not in self._network_words for word in tree.labels])[places])
            ngram_oov.append(self._ngram.lacks(component.respelled(tree.labels))[places])
        shared = math.log(self._network_sharers) * np.concatenate(network_oov)
        return BothModels(neural - shared, np.concatenate(counted), np.concatenate(ngram_oov))


def _sentences(corpus: Corpus) -> Iterator[list[str]]:
    stream = corpus.streams[TOKENS]
    words, ids = stream.vocabulary or [], (index for block in stream.blocks() for index in block.tolist())
    for length in filter(None, np.diff(stream.offsets).tolist()):
        yield [words[next(ids)] for _ in range(length)]


def _score_corpus(sweep: TokenSweep, ngram: Ngram) -> tuple[BothModels, HostArray]:
    """Also whether each token is an OOV to the network."""
    offsets = sweep.examples.offsets
    neural, oov, done = np.empty(offsets[-1]), np.empty(offsets[-1], bool), 0
    for frames, log_probs, _ in sweep:
        if sweep.mode == "streamed":  # one lane, in order
            places = done + np.arange(len(log_probs))
        else:
            places = offsets[frames.sequence] + frames.position
        neural[places], oov[places] = log_probs, frames.stream("oov")
        done += len(places)
    return JointVocabulary(sweep.spec, ngram).both_models(_sentences(sweep.corpus), neural), oov


def fitted_weight(sweep: TokenSweep, ngram: Ngram) -> float:
    both, _ = _score_corpus(sweep, ngram)
    return best_weight(both.neural, both.ngram)


def _perplexity_of(log_probs: HostArray) -> float | None:
    return perplexity(float(log_probs.sum()), len(log_probs))


def interpolated(sweep: TokenSweep, ngram: Ngram) -> Evaluation:
    both, oov = _score_corpus(sweep, ngram)
    impossible = both.ngram_oov & ngram.is_closed
    if ngram.weight == 1 and impossible.any():
        raise InputError(
            f"{ngram.path} has no {UNKNOWN}, so alone it gives {impossible.sum():,} of these tokens "
            "no probability; give a weight below 1"
        )
    mixed = both.mixed(ngram.weight)
    report = MixtureReport(
        tokens=len(mixed),
        oov=int(oov.sum()),
        log_prob=float(mixed.sum()),
        perplexity=_perplexity_of(mixed),
        perplexity_without_oov=_perplexity_of(mixed[~oov]),
        ngram_weight=ngram.weight,
        perplexity_neural=_perplexity_of(both.neural),
        perplexity_ngram=_perplexity_of(both.ngram[~impossible]),
        ngram_left_out=int(impossible.sum()),
    )
    sequences = int(np.count_nonzero(np.diff(sweep.examples.offsets)))
    return Evaluation(
        {sweep.output: report}, Headline("perplexity", report.perplexity), sweep.mode, sequences
    )
