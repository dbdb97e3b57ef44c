"""A model in any units means the same in all three searches: each equals brute force."""

from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU
from lattice_rig import random_lattices, routes, write_slf
from pytest import approx
from test_beam_search import LETTERS, PIECES, WIDE, acoustic_costs, random_scores
from units_rig import KINDS, split_texts, summed, write_ngram

import nnlm

pytestmark = pytest.mark.usefixtures("project", "unpruned")

CHARACTERS = {"<blk>": "", "天": " 天", "气": " 气", "好": " 好"}


@pytest.fixture(autouse=True)
def _own_scores(monkeypatch):
    """No text here has an unknown word, so none of the probability need be set aside for those."""
    monkeypatch.setattr("nnlm.lm.open_vocabulary._UNKNOWN_WORDS", 0)


def searched(name):
    """Write an n-gram, and return a function from a text to its log-probability."""
    write_ngram(split_texts(KINDS[name]))
    return summed(KINDS[name])


def write_lists(candidates):
    """From each utterance's texts with their costs."""
    rows = [(f"{key}-{k}", *each) for key in candidates for k, each in enumerate(candidates[key].items())]
    Path("lists").mkdir()
    Path("lists/text").write_text("".join(f"{key} {text}\n" for key, text, _ in rows), "utf-8")
    Path("lists/ac_cost").write_text("".join(f"{key} {cost + 99}\n" for key, _, cost in rows))


def assert_both_searches_follow(log_prob, words):
    lattices = random_lattices(8, 4, words=words)
    write_slf("lattices", lattices)
    candidates = {
        key: {" ".join(each.words): each.acoustic for each in sorted(routes(arcs), key=lambda r: -r.acoustic)}
        for key, arcs in lattices.items()
    }
    write_lists(candidates)
    costs = {
        key: {text: own - 2 * log_prob(text) for text, own in each.items()}
        for key, each in candidates.items()
    }
    model, weights = nnlm.load("lm.arpa"), {"lm_weight": 2, "lm_cost_weight": 0}
    for found in model.rescore("lists", **weights), model.rescore("lattices", acoustic_scale=1, **weights):
        assert [costs[key][found.best[key]] for key in costs] == approx(
            [min(costs[key].values()) for key in costs]
        )


@pytest.mark.parametrize("name", KINDS)
def test_lists_and_lattices(name):
    words = ["天", "天气", "气好天", "a", "好"] if "chinese" in name else ["a", "ab", "ba", "bab", "b"]
    assert_both_searches_follow(searched(name), words)


def test_the_log_names_the_units_and_takes_no_word_for_an_oov(caplog):
    write_ngram(split_texts(KINDS["letters"]))
    write_lists({"u": {"ab ba bb aa": 0}})
    with caplog.at_level("INFO", "nnlm"):
        nnlm.load("lm.arpa").rescore("lists")
    assert "letters, with | between words" in caplog.text and "OOV" not in caplog.text


def test_lists_and_lattices_of_pieces_are_scored_as_they_are():
    ngram = write_ngram(split_texts(KINDS["sentencepiece"]))
    assert_both_searches_follow(lambda text: ngram.score_lines([text])[0], ["▁a", "▁ab", "b", "ba"])


@pytest.mark.parametrize("name", KINDS)
def test_the_beam_search(name):
    log_prob, rng = searched(name), np.random.default_rng(0)
    for alphabet in [CHARACTERS] if "chinese" in name else [LETTERS, PIECES]:
        scores = random_scores(rng, 4, alphabet)
        costs = {text: own - 0.7 * log_prob(text) for text, own in acoustic_costs(scores, alphabet).items()}
        decoder = nnlm.Decoder(list(alphabet), ngram="lm.arpa", lm_weight=0.7, **WIDE)
        (found,) = decoder.decode_many([scores], nbest=10**6)
        assert sorted(each.cost for each in found) == approx(sorted(costs.values()), abs=2e-4)
        assert found[0].text.replace(" ", "") == min(costs, key=costs.get).replace(" ", "")


def test_a_narrow_beam_does_not_put_off_the_cost_of_letters():
    rng, symbols = np.random.default_rng(0), [*"abcdefgh|", "<pad>"]
    said, *lines = ("|".join("".join(rng.permutation(symbols[:8])[:5]) for _ in range(6)) for _ in range(200))
    decoder = nnlm.Decoder(symbols, ngram=write_ngram(lines, order=2), lm_weight=1, beam=1)
    assert decoder.decode(7 * np.eye(10)[list(map(symbols.index, said))]).words == said.split("|")


@pytest.mark.parametrize("name", ["chinese words", "chinese letters", "chinese pieces"])
def test_context_and_further_models_do_not_depend_on_where_chinese_was_cut(name):
    ngram = write_ngram(split_texts(KINDS[name]))
    Path("train.txt").write_text("天气 好 a\n" * 20, "utf-8")
    network, costs = nnlm.build("config.yaml", ["data.units=chars", "training.mode=streamed"], **CPU), []
    network.parameters = np.random.default_rng(0).normal(0, 0.4, len(network.parameters))
    for symbols, said in (["天", "气", "好"], [0, 1, 2]), (["▁", "▁天气", "好"], [1, 2]):
        scores = 40 * np.eye(4)[[1 + each for each in said]]
        options = {"lm": network, "ngram": ngram, "also": ["lm.arpa"], "context": True, **CPU}
        costs.append(
            [each.cost for (each,) in nnlm.Decoder(["<blk>", *symbols], **options).decode_many([scores] * 2)]
        )
    assert costs[0] == approx(costs[1], abs=1e-3) and costs[0][1] != approx(costs[0][0])
