"""Measuring an n-gram, and mixing it with a network over all the words that either knows.

To one model, `<unk>` stands for the words that only the other knows, and for those that neither does. Its
probability is shared equally among the former and one `<unk>` for the latter, so each model sums to one.
Another n-gram may take the network's place.
"""

import logging
import math
from collections.abc import Iterator, Sequence, Set
from itertools import islice
from typing import NamedTuple, final

import numpy as np

from nnlm.backend.device import HostArray
from nnlm.data.batching.aligned import AlignedExamples, Needs
from nnlm.data.batching.examples import Examples, corpus_sentences
from nnlm.data.corpus.reader import Corpus
from nnlm.data.corpus.schema import NEXT, TOKENS, StreamSpec
from nnlm.errors import InputError, option
from nnlm.formats.arpa import NEVER
from nnlm.formats.text import END, START, UNKNOWN
from nnlm.lm.base import LanguageModel, Tree, sentence_tree
from nnlm.lm.mixture import Component, Mixture, best_weight, mix
from nnlm.lm.ngram import Ngram
from nnlm.metrics.evaluate import TokenSweep
from nnlm.metrics.figures import perplexity
from nnlm.metrics.reports import Evaluation, Headline, MixtureReport, PerplexityReport, TwoNgramsReport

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
        self._counterpart = named if named in ngram.symbols else ngram.units.unknown
        self._network_words = set(spec.text_vocabulary.words) - {self._unknown}
        self._ngram_words = ngram.symbols - {self._counterpart}
        self._network_sharers = 1 + len(self._ngram_words - self._network_words)
        self._ngram_sharers = 1 + len(self._network_words - self._ngram_words - {START})
        unknown = [
            word in self._network_words and word not in self._ngram_words for word in spec.vocabulary or []
        ]
        self._lacking = 0.0 if spec.counts is None else spec.counts[unknown].sum() / spec.counts.sum()
        is_alike = spec.units.splits_like(ngram.units) and spec.units.text == ngram.units.text
        if ngram.states_units and not is_alike:
            raise InputError(
                f"{ngram.path} has other units or other cleaning than the model that it is mixed with; "
                "make it with `nnlm ngram --like` that model"
            )
        if self._differs_in_kind():
            raise InputError(
                f"{ngram.path} has another letter case or other units than the network, whose units are "
                f"{spec.units.kind}; make it with `nnlm ngram --like` the network"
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
        if self._ngram.is_closed and self._counterpart not in self._ngram.symbols:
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

        spellings = {self._unknown: self._counterpart, START: self._ngram.units.unknown}
        return Component(self._ngram, self._ngram.weight, unknown_cost, spellings)

    def mixture(self, network: LanguageModel) -> Mixture:
        shared = math.log(self._network_sharers)
        own = Component(network, 1 - self._ngram.weight, lambda _: shared)
        return Mixture([own, self._ngram_component()])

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


def _targets(examples: Examples) -> Iterator[tuple[HostArray, dict[str, HostArray]]]:
    """Yield the positions and the streams of whole sentences' tokens, in order."""
    for first in range(0, len(examples.offsets) - 1, _SENTENCES_AT_ONCE):
        bounds = examples.offsets[first : first + _SENTENCES_AT_ONCE + 1]
        sentences = np.arange(first, first + len(bounds) - 1).repeat(np.diff(bounds))
        positions = np.arange(bounds[0], bounds[-1]) - examples.offsets[sentences]
        yield positions, examples.fetch(sentences, positions)


@final
class NgramSweep:
    """It is to an n-gram what a `TokenSweep` is to a network, so both count the same tokens and OOVs."""

    output, mode = "output", "unordered"

    def __init__(self, ngram: Ngram, corpus: Corpus) -> None:
        self.ngram, self.corpus, self.spec = ngram, corpus, ngram.spec
        self.examples = AlignedExamples(corpus, {TOKENS: self.spec}, Needs([TOKENS], [TOKENS]))
        if self.examples.masks:
            raise InputError(f"{corpus.path}: an n-gram cannot be combined with masks; give plain text")

    def __iter__(self) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield the tokens' log-probabilities, and whether each is an OOV."""
        words = np.array(self.spec.vocabulary, object)
        for positions, streams in _targets(self.examples):
            parents = np.where(positions, np.arange(len(positions)), 0).tolist()
            tree = Tree([self.ngram.start()], parents, words[streams[NEXT]].tolist())
            yield self.ngram.score(tree)[0], streams["oov"]


def _own_log_probs(sweep: TokenSweep | NgramSweep) -> HostArray:
    if isinstance(sweep, NgramSweep):
        return np.concatenate([log_probs for log_probs, _ in sweep])
    offsets = sweep.examples.offsets
    neural, done = np.empty(offsets[-1]), 0
    for frames, log_probs, _ in sweep:
        if sweep.mode == "streamed":  # one lane, in order
            places = done + np.arange(len(log_probs))
        else:
            places = offsets[frames.sequence] + frames.position
        neural[places] = log_probs
        done += len(places)
    return neural


def fitted_weight(sweep: TokenSweep | NgramSweep, ngram: Ngram) -> float:
    both = JointVocabulary(sweep.spec, ngram).both_models(
        corpus_sentences(sweep.corpus), _own_log_probs(sweep)
    )
    return best_weight(both.neural, both.ngram)


def _perplexity_of(log_probs: HostArray) -> float | None:
    return perplexity(float(log_probs.sum()), len(log_probs))


def _evaluation(sweep: TokenSweep | NgramSweep, report: PerplexityReport) -> Evaluation:
    sequences = int(np.count_nonzero(np.diff(sweep.examples.offsets)))
    return Evaluation(
        {sweep.output: report}, Headline("perplexity", report.perplexity), sweep.mode, sequences
    )


def evaluated_alone(sweep: NgramSweep) -> Evaluation:
    tokens, oovs, total, known = int(sweep.examples.offsets[-1]), 0, 0.0, 0.0
    for log_probs, oov in sweep:
        oovs += int(oov.sum())
        total, known = total + float(log_probs.sum()), known + float(log_probs[~oov].sum())
    if oovs and sweep.ngram.is_closed:
        log.warning(
            "%s has no %s, so each OOV gets a probability of 1e%d; go by the perplexity without OOVs",
            *(sweep.ngram.path, UNKNOWN, NEVER),
        )
    figures = perplexity(total, tokens), perplexity(known, tokens - oovs)
    return _evaluation(sweep, PerplexityReport(tokens, oovs, total, *figures))


def interpolated(sweep: TokenSweep | NgramSweep, ngram: Ngram) -> Evaluation:
    """A network that has no share is not run."""
    joint, runs = JointVocabulary(sweep.spec, ngram), ngram.weight < 1
    oov = np.concatenate([streams["oov"] for _, streams in _targets(sweep.examples)])
    both = joint.both_models(
        corpus_sentences(sweep.corpus), _own_log_probs(sweep) if runs else np.zeros(len(oov))
    )
    impossible = both.ngram_oov & ngram.is_closed
    if not runs and impossible.any():
        raise InputError(
            f"{ngram.path} has no {UNKNOWN}, so alone it gives {impossible.sum():,} of these tokens "
            "no probability; give a weight below 1"
        )
    mixed = both.mixed(ngram.weight)
    report = (TwoNgramsReport if isinstance(sweep, NgramSweep) else MixtureReport)(
        tokens=len(mixed),
        oov=int(oov.sum()),
        log_prob=float(mixed.sum()),
        perplexity=_perplexity_of(mixed),
        perplexity_without_oov=_perplexity_of(mixed[~oov]),
        ngram_weight=ngram.weight,
        perplexity_neural=_perplexity_of(both.neural) if runs else None,
        perplexity_ngram=_perplexity_of(both.ngram[~impossible]),
        ngram_left_out=int(impossible.sum()),
    )
    return _evaluation(sweep, report)
