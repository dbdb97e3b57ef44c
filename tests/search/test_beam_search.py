"""The beam search against brute force, and what must not change its result."""

import functools
import itertools
import math
import re
import tracemalloc
from collections import defaultdict
from pathlib import Path

import kenlm
import numpy as np
import pytest
from language_rig import CPU, UNIGRAMS, Opened, arpa, large_arpa
from scipy.special import log_softmax, logsumexp

import nnlm
from nnlm.search.ctc import beam
from nnlm.search.ctc.words import WordCosts

pytestmark = pytest.mark.usefixtures("project")

WIDE = {"beam": 4000, "margin": 1e9}
# The symbols, and what each spells.
LETTERS = {"a": "a", "|": " ", "<pad>": "", "b": "b"}
PIECES = {"<blk>": "", "▁a": " a", "b": "b", "▁": " ", "a": "a", "<sos/eos>": ""}
WORDS = {"<blank>": "", "a": " a", "b": " b", "zebra": " zebra", "yak": " yak"}
BYTES = {"<blank>": b"", "▁a": b" a", "<0xC3>": b"\xc3", "<0xA9>": b"\xa9", "▁": b" "}
ALPHABETS = {"letters": LETTERS, "pieces": PIECES, "words": WORDS, "bytes": BYTES}


@pytest.fixture
def ngram():
    Path("lm.arpa").write_text(arpa(), "utf-8")
    return nnlm.Ngram("lm.arpa", weight=0.3)


def random_scores(rng, frames, symbols, sharpness=2):
    return log_softmax(sharpness * rng.normal(size=(frames, len(symbols))), axis=1).astype(np.float32)


def acoustic_costs(scores, alphabet):
    """Of every text, summed over every path."""
    spellings = [each if isinstance(each, bytes) else each.encode() for each in alphabet.values()]
    paths = defaultdict(list)
    for path in itertools.product(range(len(alphabet)), repeat=len(scores)):
        text = b"".join(spellings[symbol] for symbol, _ in itertools.groupby(path)).decode(errors="replace")
        paths[" ".join(text.split())].append(sum(scores.item(*pair) for pair in enumerate(path)))
    return {text: -np.logaddexp.reduce(each) for text, each in paths.items()}


def ngram_log_probs(model, text, hotwords=()):
    own = math.log(10) * np.array([score for score, _, _ in model.full_scores(text)])
    return opened_ngram(frozenset(hotwords))(text.split(), own)


@functools.cache
def opened_ngram(hotwords):
    return Opened(UNIGRAMS, 10 ** UNIGRAMS["<unk>"][0], "beam", hotwords)


def network_log_probs(lm, texts, normalized=True):
    """Of a model of words."""
    opened, scored = Opened.network("beam"), lm.score_tokens(texts, normalized=normalized)
    return [opened(text.split(), each.log_probs) for text, each in zip(texts, scored, strict=True)]


def assert_equal_to(costs, decoder, scores):
    """Not only the best text: all of them, each with its cost."""
    (found,) = decoder.decode_many([scores], nbest=10**6)
    assert {each.text: each.cost for each in found} == pytest.approx(costs, abs=2e-4)
    assert len(found) == len(costs) > 5
    assert [each.cost for each in found] == sorted(each.cost for each in found)


@pytest.mark.parametrize("kind", ALPHABETS)
def test_without_a_model_every_text_gets_the_sum_of_its_paths(kind):
    alphabet, rng = ALPHABETS[kind], np.random.default_rng(0)
    for frames in 3, 5:
        scores = random_scores(rng, frames, alphabet)
        assert_equal_to(acoustic_costs(scores, alphabet), nnlm.Decoder(list(alphabet), **WIDE), scores)


@pytest.mark.parametrize("closed", [None, ["a", "aba", "bb", "zebra", "yak"]])
@pytest.mark.parametrize("kind", ["letters", "pieces", "words"])
def test_an_ngram_and_hotwords_give_what_brute_force_does(ngram, kind, closed):
    alphabet, rng, model = ALPHABETS[kind], np.random.default_rng(1), kenlm.Model("lm.arpa")
    hotwords = {"b a": 1.5, "a b a": 4.0, "a a": -0.5} | ({} if alphabet is WORDS else {"ab": 2.0})
    boosted = {word for phrase in hotwords for word in phrase.split()}
    known = {*UNIGRAMS, *boosted}
    for _ in range(3):
        scores = random_scores(rng, 6 if alphabet is LETTERS else 4, alphabet)
        weights = {"lm_weight": rng.uniform(0, 2), "word_penalty": rng.normal(), "oov_penalty": rng.normal()}
        costs = {}
        for text, cost in acoustic_costs(scores, alphabet).items():
            words = text.split()
            if closed and not {*closed, *boosted}.issuperset(words):
                continue
            runs = (" ".join(words[a:b]) for a, b in itertools.combinations(range(len(words) + 1), 2))
            costs[text] = (
                cost
                - weights["lm_weight"] * ngram_log_probs(model, text, boosted).sum()
                + weights["word_penalty"] * len(words)
                + weights["oov_penalty"] * sum(word not in known for word in words)
                - sum(hotwords.get(run, 0) for run in runs)
            )
        decoder = nnlm.Decoder(
            list(alphabet), ngram=ngram, hotwords=hotwords, words=closed, **weights, **WIDE
        )
        assert_equal_to(costs, decoder, scores)


@pytest.mark.parametrize(("normalized", "with_ngram"), [(True, False), (False, False), (True, True)])
def test_a_network_of_words_gives_what_brute_force_does(trained, ngram, normalized, with_ngram):
    lm, model = nnlm.load("run", **CPU), kenlm.Model("lm.arpa")
    scores = random_scores(np.random.default_rng(2), 6, LETTERS)
    costs = acoustic_costs(scores, LETTERS)
    for text, log_probs in zip(costs, network_log_probs(lm, list(costs), normalized), strict=True):
        if with_ngram:
            log_probs = logsumexp([log_probs, ngram_log_probs(model, text)], 0, [[0.7], [0.3]])
        costs[text] -= 0.8 * log_probs.sum()
    options = {"lm": lm, "ngram": ngram if with_ngram else None, "normalized": normalized, "lm_weight": 0.8}
    assert_equal_to(costs, nnlm.Decoder(list(LETTERS), **options, **WIDE), scores)


@pytest.mark.parametrize("units", ["{type: chars}", "{type: sentencepiece, size: 9}"])
@pytest.mark.parametrize("kind", ["letters", "pieces"])
def test_a_network_of_other_units_gives_what_brute_force_does(kind, units):
    Path("train.txt").write_text("ab abba b aab\nba ab ab a\n" * 20)
    lm, alphabet = nnlm.build("config.yaml", [f"data.units={units}"], **CPU), ALPHABETS[kind]
    rng = np.random.default_rng(3)
    lm.parameters = rng.normal(0, 0.4, len(lm.parameters))
    scores = random_scores(rng, 5, alphabet)
    acoustic = acoustic_costs(scores, alphabet)
    costs = dict(zip(acoustic, np.array(list(acoustic.values())) - lm.score(list(acoustic)), strict=True))
    assert_equal_to(costs, nnlm.Decoder(list(alphabet), lm=lm, lm_weight=1, **WIDE), scores)


def summary(transcripts):
    return {each.text: pytest.approx(each.cost, rel=1e-5) for each in transcripts}


def test_neighbours_chunks_and_forgetting_change_nothing(trained, ngram, monkeypatch):
    rng = np.random.default_rng(4)
    utterances = [random_scores(rng, frames, LETTERS, 3) for frames in (150, 0, 1, 40, 7, 90)]
    options = {"lm": nnlm.load("run", **CPU), "ngram": ngram, "hotwords": {"ab a": 2}, "beam": 6}
    decoder = nnlm.Decoder(list(LETTERS), **options)
    together = list(decoder.decode_many(utterances, nbest=4))
    assert len(together[0][0].words) > 10 and together[1][0].words == []
    timed = decoder.timed_words(utterances[0], 0.02)
    assert [each.word for each in timed] == together[0][0].words

    monkeypatch.setattr(beam, "_FIRST_TRACE", 1)
    assert decoder.timed_words(utterances[0], 0.02) == timed
    for scores, expected in zip(utterances, together, strict=True):
        assert decoder.decode(scores).text == expected[0].text
        stream = decoder.stream()
        for chunk in np.split(scores, sorted(rng.integers(len(scores) + 1, size=9))):
            stream.feed(chunk)
            stream.finish()
        assert {each.text: each.cost for each in stream.finish(4)} == summary(expected)


def heard(text, symbols="a|_b"):
    """A frame for each character."""
    return np.log(np.eye(len(symbols))[[symbols.index(each) for each in text]] + 1e-9)


def test_a_stream_shows_the_word_that_is_being_said(ngram):
    stream = nnlm.Decoder(list(LETTERS), ngram=ngram).stream()
    assert [stream.feed(heard(each)) for each in ("_", "aa", "b_", "|_|b", "_b")] == [
        "",
        "a",
        "ab",
        "ab b",
        "ab bb",
    ]


@pytest.mark.parametrize("kind", ALPHABETS)
def test_a_streams_text_is_that_of_its_leading_hypothesis(kind, monkeypatch):
    monkeypatch.setattr(beam, "_FIRST_TRACE", 8)
    symbols, rng = list(ALPHABETS[kind]), np.random.default_rng(8)
    decoder, scores = nnlm.Decoder(symbols, beam=4), random_scores(rng, 80, symbols)
    stream = decoder.stream()
    for stop in range(2, len(scores), 2):
        text = stream.feed(scores[stop - 2 : stop])
        assert text == decoder.stream().feed(scores[:stop]) == " ".join(text.split())
    assert len(text) > 20


def test_a_long_unknown_word_pays_for_its_letters():
    Path("lm.arpa").write_text(large_arpa(), "utf-8")
    decoder = nnlm.Decoder(list(LETTERS), ngram="lm.arpa", lm_weight=1)
    short, middle, long = (decoder.decode(heard("ab" * count)).lm_cost for count in (4, 6, 8))
    assert long - middle == pytest.approx(middle - short) and long - middle > 2
    text = "a|b|" * 40  # without any of its boundaries it is one word, which <unk> alone would make cheaper
    assert decoder.decode(np.logaddexp(heard(text), heard(text.replace("|", "_")))).words == ["a", "b"] * 40


def test_a_closed_search_ends_before_a_word_that_it_cannot_finish():
    decoder = nnlm.Decoder(list(LETTERS), words=["a", "bab"], beam=1)
    assert decoder.decode(heard("a|ba")).text == "a"
    assert [each.word for each in decoder.timed_words(heard("a|ba"), 1)] == ["a"]


def test_a_narrow_beam_keeps_the_beginning_of_a_hotword():
    scores = np.logaddexp(heard("a_a|a_a"), heard("b_b|b_b") - 1)
    assert nnlm.Decoder(list(LETTERS), beam=1).decode(scores).text == "aa aa"
    assert nnlm.Decoder(list(LETTERS), beam=1, hotwords={"bb bb": 6}).decode(scores).text == "bb bb"


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_the_beam_and_not_the_utterances(trained):
    lm = nnlm.load("run", **CPU)
    decoder, scores = (
        nnlm.Decoder(list(LETTERS), lm=lm, beam=4),
        random_scores(np.random.default_rng(5), 12, LETTERS),
    )

    def decode(count):
        assert sum(1 for _ in decoder.decode_many(itertools.repeat(scores, count))) == count

    decode(128)
    assert peak_bytes(lambda: decode(512)) < 1.3 * peak_bytes(lambda: decode(128))
    assert not lm.runtime.tree.held


def test_a_long_stream_keeps_little_more_than_its_text(ngram):
    stream, rng = nnlm.Decoder(list(LETTERS), ngram=ngram, beam=16).stream(), np.random.default_rng(6)
    stream.feed(heard("_"))
    peak = peak_bytes(lambda: [len(stream.feed(random_scores(rng, 100, LETTERS))) for _ in range(30)])
    assert peak < 1000 * len(stream.finish()[0].text)


def test_a_tokenizers_vocabulary_is_taken_by_its_columns_and_not_its_order():
    scores = np.log([[0.1, 0.1, 0.7, 0.1], [0.1, 0.1, 0.1, 0.7]])
    assert nnlm.Decoder({"b": 3, "a": 2, "<pad>": 0, "|": 1}).decode(scores).text == "ab"
    with pytest.raises(nnlm.InputError, match="its own column, from 0 to 2"):
        nnlm.Decoder({"<pad>": 0, "a": 1, "b": 1})


@pytest.mark.parametrize(
    ("keywords", "fix"),
    [
        ({"lm": 3}, "`lm` is 3; give a path"),
        ({"also": ["run"]}, "`also` needs `lm` or `ngram`"),
        ({"hotwords": ["ab"]}, "their boosts"),
        ({"beam": 2.5}, "`beam` is 2.5; give a whole number"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(keywords, fix):
    with pytest.raises(nnlm.InputError, match=fix):
        nnlm.Decoder(list(LETTERS), **keywords)


CASED = {"<blk>": "", "|": " ", "A": "A", "a": "a", "B": "B", ",": ",", "'": "'"}


def test_case_and_punctuation_give_what_brute_force_does(ngram):
    model, scores = kenlm.Model("lm.arpa"), random_scores(np.random.default_rng(7), 4, CASED)
    costs = acoustic_costs(scores, CASED)
    for text in costs:
        costs[text] -= 0.4 * sum(map(str.isalpha, text))
        plain = " ".join(re.findall(r"[ab]+(?:'[ab]+)*", text.lower()))
        costs[text] -= 0.7 * ngram_log_probs(model, plain).sum()
    decoder = nnlm.Decoder(list(CASED), ngram=ngram, lm_weight=0.7, letter_penalty=-0.4, **WIDE)
    assert_equal_to(costs, decoder, scores)


@pytest.mark.parametrize("symbols", ["AB'É", "abe\u0301'", "aAbBÉ,.'", "ab今天'"])
@pytest.mark.parametrize("more", [["a'b", "ab", "abé", "今"], ["A", "Ab", "aB", "B'", ",", "a."]])
def test_the_compiled_ngram_answers_as_the_python_one_does(symbols, more, monkeypatch):
    Path("lm.arpa").write_text(arpa(UNIGRAMS | dict.fromkeys(more, (-1.2, -0.1))), "utf-8")
    symbols, rng = ["<pad>", "|", *symbols], np.random.default_rng(9)
    utterances = [random_scores(rng, 25, symbols) + 2 * (np.arange(len(symbols)) < 2) for _ in range(8)]
    answer, asked = WordCosts.answer, []
    monkeypatch.setattr(WordCosts, "answer", lambda *given: asked.extend(given[1]) or answer(*given))

    def search():
        asked.clear()
        decoder = nnlm.Decoder(symbols, ngram="lm.arpa", lm_weight=0.8, word_penalty=-1, oov_penalty=0.5)
        return list(decoder.decode_many(utterances, nbest=8)), len(asked)

    compiled, few = search()
    monkeypatch.setattr(nnlm.Ngram, "table", None)
    for own, expected in zip(compiled, search()[0], strict=True):
        assert {each.text: each.cost for each in own} == summary(expected)
        assert own[0].terms == pytest.approx(expected[0].terms)
    assert few < len(asked)


def test_a_subtracted_ngram_gives_what_brute_force_does(ngram):
    own = UNIGRAMS | {"a": (-0.2, -0.5), "ab": (-1, 0)}
    Path("own.arpa").write_text(arpa(own), "utf-8")
    model, internal, opened = kenlm.Model("lm.arpa"), kenlm.Model("own.arpa"), Opened(own, 0.01, "beam")
    scores = random_scores(np.random.default_rng(10), 5, LETTERS)
    costs = acoustic_costs(scores, LETTERS)
    for text in costs:
        log_probs = [math.log(10) * score for score, _, _ in internal.full_scores(text)]
        costs[text] += 0.4 * opened(text.split(), log_probs).sum() - ngram_log_probs(model, text).sum()
    options = {"ngram": ngram, "lm_weight": 1, "subtract": "own.arpa"}
    assert_equal_to(costs, nnlm.Decoder(list(LETTERS), **options, subtract_weight=0.4, **WIDE), scores)
    assert nnlm.Decoder(list(LETTERS), **options).weights["subtract_weight"] == 0.3


def test_tuning_gives_back_the_letters_that_a_recognizer_swallows():
    doubtful = np.logaddexp(heard("ab_"), heard("a__") + 0.3)
    scores, decoder = dict.fromkeys(map(str, range(30)), doubtful), nnlm.Decoder(list(LETTERS))
    assert decoder.decode(doubtful).text == "a"
    assert decoder.tune(scores, dict.fromkeys(scores, "ab"))["letter_penalty"] < -0.3
    assert decoder.decode(doubtful).terms["letter_penalty"] == 2


def test_a_negative_boost_spares_an_unknown_word_nothing(ngram):
    plain, disfavored = (
        nnlm.Decoder(list(LETTERS), ngram=ngram, hotwords=hotwords, oov_penalty=2).decode(heard("abab"))
        for hotwords in (None, {"abab": -1})
    )
    assert disfavored.cost == pytest.approx(plain.cost + 1)


def test_a_small_vocabulary_gets_half_the_weight_unless_the_search_is_closed(ngram):
    Path("large.arpa").write_text(large_arpa(), "utf-8")
    options = {"ngram": ngram}, {"ngram": ngram, "words": ["a"]}, {"ngram": "large.arpa"}
    assert [nnlm.Decoder(list(LETTERS), **each).weights["lm_weight"] for each in options] == [
        0.15,
        0.3,
        0.274,
    ]
