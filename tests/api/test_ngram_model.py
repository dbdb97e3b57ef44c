"""An n-gram file where a language model's checkpoint goes."""

import gzip
import itertools
from pathlib import Path

import numpy as np
import pytest
from language_rig import BIGRAMS, CPU, UNIGRAMS, Opened, arpa, scores
from lattice_rig import kaldi_binary, random_lattices, write_words
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, refusal, report, train

from nnlm import Decoder, InputError, load

pytestmark = pytest.mark.usefixtures("project")

BINARY = Path(__file__).parents[1] / "formats/bigram.klm"  # of the same model
LINES = ["a b", "zebra a yak", "d <unk> é", "b <s> c", "a a"]
TEXT = "".join(f"{line}\n" for line in LINES)
IS_OOV = np.isin([word for line in LINES for word in [*line.split(), "</s>"]], ["yak", "<s>"])


def by_formula(lines, unigrams=UNIGRAMS):
    found = []
    for line in lines:
        words = [word if word in unigrams and word != "<s>" else "<unk>" for word in line.split()]
        for before, word in itertools.pairwise(["<s>", *words, "</s>"]):
            found.append(BIGRAMS.get(f"{before} {word}", unigrams[before][1] + unigrams[word][0]))
    return np.log(10) * np.array(found)


@pytest.fixture(autouse=True)
def _files(project):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path("unnamed.gz").write_bytes(gzip.compress(f"A title\n{arpa()}".encode()))
    Path("held.txt").write_text(TEXT + "\n", "utf-8")


@pytest.mark.parametrize("model", ["lm.arpa", "unnamed.gz", BINARY])
def test_eval_score_and_info_take_it(model):
    expected = by_formula(LINES)
    assert evaluate(model, "held.txt") == approx(
        {
            "data": "held.txt",
            "mode": "unordered",
            "sequences": len(LINES),
            "tokens": len(expected),
            "oov": 2,
            "log_prob": expected.sum(),
            "perplexity": np.exp(-expected.mean()),
            "perplexity_without_oov": np.exp(-expected[~IS_OOV].mean()),
        }
    )
    found = scores(TEXT, "--per-token", "--oov-penalty=2", run=model)
    assert found == approx(expected - 2 * IS_OOV, abs=1e-5)
    facts = report("info", model)
    assert (facts["kind"], facts["order"], facts["vocabulary_size"]) == ("ngram", 2, len(UNIGRAMS) - 1)
    assert facts["ngrams"] == (None if model == BINARY else [len(UNIGRAMS), len(BIGRAMS)])


@pytest.mark.parametrize(
    "line", ["", " a\tb ", "a\nb", "a\xa0b", "\ud800 a", "<s> a b </s>", "a </s> b", "a\0"]
)
def test_all_ways_to_score_a_line_agree(line):
    model, lines = load("lm.arpa"), ["zebra a", line, "b"]
    totals = [each.total for each in model.score_tokens(lines)]
    assert model.score(iter(lines)) == approx(totals)
    assert totals[::2] == approx([by_formula([each]).sum() for each in lines[::2]])


def test_two_ngrams_are_mixed():
    other = UNIGRAMS | {"a": (-0.2, 0), "d": (-3, 0), "c": (-4, 0)}
    Path("other.arpa").write_text(arpa(other), "utf-8")
    grid = np.linspace(0, 1, 1001)[:, None]
    mixed = np.log((1 - grid) * np.exp(by_formula(LINES)) + grid * np.exp(by_formula(LINES, other)))
    assert scores(TEXT, "--per-token", "--ngram=other.arpa", run="lm.arpa") == approx(mixed[500], abs=1e-5)
    options = "lm.arpa", "held.txt", "--ngram=other.arpa", "--ngram-fit=held.txt"
    found = evaluate(*options)
    assert 0.05 < found["ngram_weight"] == approx(mixed.sum(1).argmax() / 1000, abs=1e-3)
    assert found["log_prob"] == approx(mixed.sum(1).max())
    assert "network" not in nnlm("eval", *options).stdout


def test_oovs_cost_a_model_without_unk_dearly():
    Path("lm.arpa").write_text(arpa({word: UNIGRAMS[word] for word in UNIGRAMS.keys() - {"<unk>"}}), "utf-8")
    model = load("lm.arpa")
    found = model.evaluate({"tokens": ["a yak"]})
    assert found.log_prob == approx(np.log(10) * (-0.2 - 99 - 0.7))
    assert found.perplexity_without_oov == approx(10**0.45)
    assert "go by the perplexity without OOVs" in nnlm("eval", "lm.arpa", "held.txt").stderr


def test_lists_take_it_as_the_main_model_and_beside_a_network(trained):
    random, texts = np.random.default_rng(0), ["a b", "b a", "zebra a", "c", "d é", "yak b"]
    costs = random.uniform(0, 4, (12, len(texts)))
    rows = [(f"u-{n}-{k + 1}", texts[k], costs[n, k]) for n, k in np.ndindex(costs.shape)]
    Path("lists").mkdir()
    Path("lists/text").write_text("".join(f"{key} {text}\n" for key, text, _ in rows), "utf-8")
    Path("lists/ac_cost").write_text("".join(f"{key} {cost}\n" for key, _, cost in rows))
    opened = Opened(UNIGRAMS, 0.01)
    totals = costs - 0.4 * np.array([opened(text.split(), by_formula([text])).sum() for text in texts])
    best = {f"u-{n}": texts[k] for n, k in enumerate(totals.argmin(1))}
    ngram, network = load("lm.arpa", **CPU), load("run", **CPU)
    assert ngram.rescore("lists", lm_weight=0.4, oov_penalty=0).best == best
    assert ngram.rescore("lists", lm_weight=0.4, oov_penalty=0, also=["run"], also_weight=[0]).best == best
    for also in "lm.arpa", ngram:
        found = network.rescore("lists", lm_weight=0, oov_penalty=0, also=[also], also_weight=[0.4])
        assert found.best == best
    cached = ngram.rescore("lists", lm_weight=0.4, oov_penalty=0, context=True, cache_weight=1e6).best
    assert len(set(cached.values())) < len(set(best.values()))


def test_a_lattice_that_gets_its_own_ngram_back_is_unchanged():
    write_words()
    Path("lat.ark").write_bytes(kaldi_binary(random_lattices(3, 20)))
    options = "rescore", "lm.arpa", "lat.ark", "--words=words.txt", "--lm-weight=1", "--oov-penalty=0"
    assert report(*options, "--ngram=lm.arpa")["changed"] == 0 < report(*options)["changed"]


def test_decoding_takes_it_by_either_name():
    symbols, frames = ["<pad>", "|", "a", "b", "c"], np.random.default_rng(0).normal(0, 2, (30, 5))
    by_lm, by_ngram, alone = (
        Decoder(symbols, **given).decode(frames) for given in ({"lm": "lm.arpa"}, {"ngram": "lm.arpa"}, {})
    )
    assert by_lm == by_ngram != alone


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval"], "no validation set of its own"),
        (["eval", "held.txt", "--cache=5"], "--cache is for networks"),
        (["eval", "held.txt", "--dynamic"], "--dynamic is for networks"),
        (["eval", "held.txt", "--mode=streamed"], "takes each sentence alone"),
        (["generate"], "give a network's checkpoint"),
        (["predict", "held.txt", "-o", "out.h5"], "give a network's checkpoint"),
        (["export", "out.onnx"], "give a network's checkpoint"),
        (["detect", "held.txt"], "give a network's checkpoint"),
        (["align", "held.txt"], "give a network's checkpoint"),
        (["decode", "held.txt"], "give a network's checkpoint"),
    ],
)
def test_what_needs_a_network_is_refused(arguments, message):
    assert message in refusal(arguments[0], "lm.arpa", *arguments[1:])


def test_python_calls_that_need_a_network_are_refused():
    model = load("lm.arpa")
    for call in lambda: model.parameters, lambda: model.step(["a"]), lambda: model.save("out.h5"):
        with pytest.raises(InputError, match="is an n-gram model"):
            call()


def test_text_in_another_case_is_refused():
    Path("held.txt").write_text("A B C D\n" * 50)
    assert "known in lower case" in refusal("eval", "lm.arpa", "held.txt")


def test_a_network_without_a_share_is_not_run(trained, monkeypatch):
    monkeypatch.delattr("nnlm.lm.network.NetworkModel._walk")
    monkeypatch.delattr("nnlm.metrics.evaluate.TokenSweep.__iter__")
    options = "--ngram=lm.arpa", "--ngram-weight=1"
    assert scores(TEXT, "--per-token", *options) == approx(by_formula(LINES), abs=1e-5)
    found = evaluate("run", "held.txt", *options)
    assert (found["log_prob"], found["perplexity_neural"]) == (approx(by_formula(LINES).sum()), None)
    assert "network" not in nnlm("eval", "run", "held.txt", *options, *ONE_CORE).stdout


@pytest.mark.parametrize("units", ["words", "chars"])
def test_a_file_that_states_its_units_reads_text_as_the_network_does(trained, units):
    Path("train.txt").write_text("A bad cab, [unk]! Dab a cab.\n" * 30)
    Path("held.txt").write_text("A BAD, bad Cab! [unk] zebra?\n\n...\nDab.\n")
    settings = "data.text={case: lower, punctuation: remove}", "data.vocabulary.unknown='[unk]'"
    train(
        "output=like", f"data.units={units}", "data.valid=train.txt", "data.test=null", *settings, max_steps=1
    )
    network = load("like", **CPU)
    words, frontend = network.vocabulary, network.graph.schema["tokens"].frontend
    unigrams = "".join(f"{-np.log10(len(words))} {word}\n" for word in words)
    header = f"# nnlm units: {frontend}\n\\data\\\nngram 1={len(words)}\n"
    Path("like.arpa").write_text(f"{header}\\1-grams:\n{unigrams}\\end\\\n")

    own, neural = evaluate("like.arpa", "held.txt"), evaluate("like", "held.txt")
    for key in "sequences", "tokens", "oov", "words":
        assert own.get(key) == neural.get(key)
    assert own["oov"] and own["perplexity"] == approx(len(words))
    assert evaluate("like", "held.txt", "--ngram=like.arpa")["perplexity_ngram"] == approx(len(words))
    lines, ngram = Path("held.txt").read_text().splitlines(), load("like.arpa")
    for ours, theirs in zip(ngram.score_tokens(lines), network.score_tokens(lines), strict=True):
        assert (ours.symbols, ours.oov.tolist()) == (theirs.symbols, theirs.oov.tolist())
    assert network.score(lines, ngram="like.arpa", ngram_weight=1) == approx(ngram.score(lines))
    assert "other units or other cleaning" in refusal(
        "score", "run", "held.txt", "--ngram=like.arpa", *ONE_CORE
    )
