"""Decoding a set, and writing what is asked for as each utterance ends."""

from collections.abc import Iterable
from typing import IO, NamedTuple

from nnlm.errors import InputError
from nnlm.formats.ctm import ctm_lines
from nnlm.formats.nbest import FirstPass, Hypothesis, NbestWriter
from nnlm.formats.problems import BadUtterance
from nnlm.progress import ProgressBar
from nnlm.search.ctc.batch import search_all
from nnlm.search.ctc.beam import Search, Transcript
from nnlm.search.ctc.tally import Tally
from nnlm.search.ctc.utterances import Utterance
from nnlm.search.weights import Weights

_ENOUGH_WORDS = 1000  # to judge the language model by, before the set ends


def _hypothesis(found: Transcript, weights: Weights) -> Hypothesis:
    """`ac_cost` takes the terms that a list's reader cannot work out, so that it ranks as the search did."""
    unspaced = found.word_count - len(found.words)
    rest = weights.oov_penalty * found.oovs + weights.word_penalty * unspaced - found.boost
    return Hypothesis(found.text, found.ac_cost + rest, found.lm_cost)


def _check_oovs(search: Search, words: int, oovs: int) -> None:
    """Such a model only runs words together, as one unknown word is cheaper than two."""
    if 2 * oovs > words + 10 and search.weights.lm_weight and not search.lexicon.is_closed:
        raise InputError(
            f"the language model lacks {oovs / words:.0%} of the decoded words; check its language, "
            "its units, the order of the symbols, --blank and --word-boundary, or decode without it"
        )


class Outputs(NamedTuple):
    text: IO[bytes] | None = None
    nbest: NbestWriter | None = None
    ctm: IO[bytes] | None = None
    frame_seconds: float = 0.0
    channel: int | None = None


def decode_set(
    search: Search, utterances: Iterable[Utterance], count: int, tally: Tally, outputs: Outputs
) -> None:
    """`count` transcripts of each utterance go to the tally, and to the n-best folder."""
    results = ProgressBar(
        search_all(search, utterances, count), unit=" utterances", leave=False, disable=None
    )
    weights, words, oovs = search.weights, 0, 0
    if outputs.nbest:
        lm_weight = weights.lm_weight if search.language.has_models else 0.0
        outputs.nbest.write_first_pass(FirstPass(lm_weight, weights.word_penalty))
    for (key, scores), (transcripts, symbols) in results:
        tally.add(key, search.alphabet.greedy(scores), transcripts)
        words, oovs = words + transcripts[0].word_count, oovs + transcripts[0].oovs
        if words >= _ENOUGH_WORDS:
            _check_oovs(search, words, oovs)
        if outputs.text:
            outputs.text.write(" ".join([key, *transcripts[0].words]).encode() + b"\n")
            outputs.text.flush()
        if outputs.nbest:
            outputs.nbest.write(key, [_hypothesis(each, weights) for each in transcripts])
        if outputs.ctm:
            try:
                timed = search.alphabet.timed_words(scores, symbols, outputs.frame_seconds)
            except BadUtterance as problem:
                raise InputError(f"'{key}' {problem}; cut it into shorter utterances") from None
            outputs.ctm.write(ctm_lines(key, timed, outputs.channel).encode())
    _check_oovs(search, words, oovs)
