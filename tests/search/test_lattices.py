"""Lattice rescoring, against a listing of every path."""

import functools
import math
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from edit_distance import distance
from language_rig import BIGRAMS, CPU, UNIGRAMS, Opened, Reference, arpa
from lattice_rig import (
    WORDS,
    Arc,
    kaldi_binary,
    kaldi_text,
    random_lattices,
    read_kaldi_text,
    routes,
    write_words,
)
from pytest import approx
from runs import ONE_CORE, nnlm, refusal, report, train

from nnlm import InputError, load

pytestmark = pytest.mark.usefixtures("project")

KALDI = ("--words=words.txt", "--acoustic-scale=0.5", *ONE_CORE)
WEIGHTS = ("--lm-weight=0.7", "--lm-cost-weight=0.4", "--word-penalty=-1.5", "--oov-penalty=0.8")
REACH = 4  # of the tiny model: the last word, and three before it


def write(lattices, name="lat.ark"):
    write_words()
    Path(name).write_bytes(kaldi_binary(lattices))
    return lattices


def write_references(references, name="ref"):
    Path(name).write_text("".join(f"{key} {' '.join(words)}\n" for key, words in references.items()), "utf-8")


def rescored(*options):
    """The report, and the lattices that were written."""
    found = report("rescore", "run", "lat.ark", "--write-lattices=ark,t:new", "--output=-", *KALDI, *options)
    return found, read_kaldi_text(Path("new").read_text())


def language_cost(log_prob):
    """Under WEIGHTS."""
    cost = functools.cache(
        lambda words: -0.7 * log_prob(words) - 1.5 * len(words) + 0.8 * words.count("zebra")
    )
    return lambda route: cost(route.words) + 0.4 * route.graph


def network():
    reference, opened = Reference(), Opened.network()
    return lambda words: opened(words, reference.log_probs(words)).sum()


def first_pass(route):
    return 0.5 * route.acoustic + route.graph


def assert_exact(lattices, cost, *options):
    """Every path is still there, with its alignment and its own cost, and the cheapest was chosen."""
    found, written = rescored(*WEIGHTS, *options)
    for key, arcs in lattices.items():
        expected = [route._replace(graph=cost(route)) for route in routes(arcs)]
        both = (
            sorted(each, key=lambda r: (r.words, r.alignment, r.acoustic, r.graph))
            for each in (expected, routes(written[key]))
        )
        for old, new in zip(*both, strict=True):
            assert (new.words, new.alignment) == (old.words, old.alignment)
            assert abs(new.graph - old.graph) < 1e-3 and abs(new.acoustic - old.acoustic) < 1e-5
        assert found["best"][key] == " ".join(min(expected, key=first_pass).words)
    return found


@pytest.mark.parametrize("merge", [[], [f"--merge={REACH}"]])
def test_a_wide_search_equals_brute_force(trained, merge, monkeypatch):
    monkeypatch.setattr("nnlm.search.lattice.expansion._FIRST_ROOM", 16)
    monkeypatch.setattr("nnlm.search.lattice.rescoring._LATTICES_AT_ONCE", 5)
    monkeypatch.setattr("nnlm.lm.network._LANES", 32)
    lattices = write(random_lattices(12, 8))
    found = assert_exact(lattices, language_cost(network()), "--max-histories=1000", *merge)
    assert found["changed"] > 3 and found["bounded"] == 0


def test_a_merge_as_long_as_the_memory_saves_work_and_a_shorter_one_is_inexact(trained):
    lattices, cost = write(random_lattices(1, 10, words=["a", "b"])), language_cost(network())
    unmerged = assert_exact(lattices, cost, "--max-histories=1000")
    assert assert_exact(lattices, cost, f"--merge={REACH}")["hypotheses"] < unmerged["hypotheses"] / 2
    with pytest.raises(AssertionError):
        assert_exact(lattices, cost, f"--merge={REACH - 1}")


@pytest.mark.parametrize(
    "settings",
    [
        ["data.units=chars"],
        ["data.units={type: sentencepiece, size: 10}"],
        ["model.layers=[{type: embedding, size: 8}, {type: lstm, size: 8}, {type: softmax}]"],
    ],
    ids=["chars", "pieces", "lstm"],
)
def test_other_models_give_the_scores_of_whole_sentences(settings):
    train(*settings, max_steps=3)
    lattices, model = write(random_lattices(3, 5, words=[*WORDS[:4], "é"])), load("run", **CPU)
    for arcs in lattices.values():
        arcs[0] = arcs[0]._replace(word="zebra")
    write(lattices)
    opened = None if "units" in settings[0] else Opened.network()

    def cost(route):
        (scored,) = model.score_tokens([" ".join(route.words)])
        total = opened(route.words, scored.log_probs).sum() if opened else scored.total
        return -0.7 * total + 0.4 * route.graph - 1.5 * len(route.words) + 0.8 * scored.oov.sum()

    assert_exact(lattices, cost)


def test_unnormalized_scores_are_those_of_whole_sentences(trained):
    model, opened = load("run", **CPU), Opened.network()
    cost = language_cost(lambda words: opened.total(model, words, normalized=False))
    assert_exact(write(random_lattices(3, 5)), cost, "--unnormalized")


def test_the_first_passes_ngram_is_taken_out(trained):
    def bigram(words):
        pairs = zip(("<s>", *words), (*words, "</s>"), strict=True)
        return math.log(10) * sum(BIGRAMS.get(f"{x} {y}", UNIGRAMS[x][1] + UNIGRAMS[y][0]) for x, y in pairs)

    Path("lm.arpa").write_text(arpa(), "utf-8")
    lattices, neural = write(random_lattices(4, 6)), network()
    assert_exact(lattices, language_cost(lambda words: neural(words) - bigram(words)), "--ngram=lm.arpa")
    assert rescored("--ngram=lm.arpa", "--lm-weight=0.8")[0]["lm_cost_weight"] == 1
    assert rescored("--lm-weight=0.8")[0]["lm_cost_weight"] == 0.2


def test_ignored_words_are_written_but_not_scored(trained):
    spoken, cost = lambda words: tuple(word for word in words if word != "c"), language_cost(network())
    lattices = write(random_lattices(4, 6))
    assert_exact(lattices, lambda route: cost(route._replace(words=spoken(route.words))), "--ignore=c")


@pytest.mark.parametrize("limit", ["--max-histories=1", "--merge=1", "--lattice-beam=0"])
def test_without_an_lm_weight_the_first_pass_stands(trained, limit):
    lattices = write(random_lattices(10, 8))
    best = rescored("--lm-weight=0", limit)[0]["best"]
    assert best == {key: " ".join(min(routes(arcs), key=first_pass).words) for key, arcs in lattices.items()}


@pytest.mark.parametrize("limit", ["--max-histories=3", "--lattice-beam=2.5"])
def test_pruning_keeps_the_best_paths(trained, limit):
    lattices = write(random_lattices(5, 8))
    found, written = rescored("--lm-weight=0", "--merge=99", limit)
    assert found["bounded"] == (5 if "histories" in limit else 0)
    for key, arcs in lattices.items():
        every, kept = (sorted(map(first_pass, routes(each))) for each in (arcs, written[key]))
        assert 1 < len(kept) < len(every)
        if "beam" in limit:
            within = [cost for cost in every if cost <= every[0] + 2.5]
            assert kept[: len(within)] == approx(within)
        else:  # 30 histories hold at least four paths of seven words
            assert kept[:4] == approx(every[:4])


def test_the_work_is_bounded(trained):
    length, random = 200, np.random.default_rng(0)
    arcs = [Arc(n, n + 1, word, random.random(), 0, ()) for n in range(length) for word in WORDS[1:]]
    write({"long": [*arcs, Arc(length, None, "<eps>", 0, 0, (1,))]})
    found, written = rescored("--max-histories=5")
    assert found["bounded"] == 1 and len(found["best"]["long"].split()) == length
    assert 5 * length <= len({arc.source for arc in written["long"]}) <= 6 * length + 10


@pytest.mark.parametrize("unit", ["word", "char"])
def test_error_rates_match_a_plain_computation(trained, unit):
    lattices, random = write(random_lattices(12, 6)), np.random.default_rng(1)
    references = {key: random.choice([*WORDS[1:], "bra"], random.integers(9)).tolist() for key in lattices}
    write_references(references)
    found, _ = rescored("--ref=ref", f"--error-unit={unit}", "--lattice-beam=1")  # the oracle is not pruned

    units = "".join if unit == "char" else list
    expected = np.zeros(3, int)
    for key, arcs in lattices.items():
        errors = {route: distance(units(references[key]), units(route.words)) for route in routes(arcs)}
        after = distance(units(references[key]), units(found["best"][key].split()))
        expected += errors[min(errors, key=first_pass)], after, min(errors.values())
    assert [found[f"errors_{stage}"] for stage in ("before", "after", "oracle")] == expected.tolist()
    assert found["wer_oracle"] == approx(100 * expected[2] / sum(len(units(w)) for w in references.values()))


def test_tuning_finds_weights_that_can_be_given_again(trained):
    cost = language_cost(network())
    for name, seed in ("dev", 1), ("test", 2):
        lattices = write(random_lattices(25, 5, seed), f"{name}.ark")
        truth = {
            key: min(routes(arcs), key=lambda r: cost(r) + 0.5 * r.acoustic).words
            for key, arcs in lattices.items()
        }
        write_references(truth, f"{name}.ref")
    tuning = "rescore", "run", "test.ark", "--ref=test.ref", "--tune=dev.ark", "--tune-ref=dev.ref", *KALDI
    tuned = report(*tuning)
    assert tuned["tune"]["errors_after"] < tuned["tune"]["errors_before"] / 8
    assert tuned["errors_after"] < tuned["errors_before"] / 2

    fixed = nnlm(*tuning, "--word-penalty=-1.5").stdout.splitlines()
    assert "--word-penalty -1.5 " in fixed[0]
    again = nnlm("rescore", "run", "dev.ark", "--ref=dev.ref", *KALDI, *fixed[0].split()[1:])
    assert again.stdout.splitlines()[2] == fixed[2]


def test_empty_lattices_get_empty_hypotheses_and_a_warning(trained):
    dead_end = [Arc(0, 1, "a", 1, 1, ())]
    write({"none": [], "stuck": dead_end, "whole": [*dead_end, Arc(1, None, "<eps>", 1, 1, ())]})
    write_references({"none": "ab", "stuck": "a", "whole": "a"})
    options = "lat.ark", "--ref=ref", "--tune=lat.ark", "--tune-ref=ref", "--write-lattices=new.ark", *KALDI
    result = nnlm("rescore", "run", *options, "-o", "-")
    assert result.stdout == "none\nstuck\nwhole a\n"
    assert "2 lattices, such as 'none', are empty" in result.stderr
    assert "75.00% before, 75.00% after, 75.00% oracle" in result.stderr
    assert nnlm("rescore", "run", "new.ark", *KALDI).stdout == result.stdout
    write({"none": []})
    assert nnlm("rescore", "run", "lat.ark", *KALDI).stdout == "none\n"


def test_memory_does_not_follow_the_number_of_lattices(trained, monkeypatch):
    monkeypatch.setattr("nnlm.search.lattice.rescoring._LATTICES_AT_ONCE", 4)
    model, (arcs,), peaks = load("run", **CPU), random_lattices(1, 12).values(), []
    write_words()
    for count in 8, 40, 120:  # the first run also records the network's steps
        Path("lat.ark").write_bytes(kaldi_text({f"u{number}": arcs for number in range(count)}))
        tracemalloc.start()
        try:
            _, found = model.rescore_lattices(
                "lat.ark", words="words.txt", write_lattices="new", max_histories=5
            )
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert found["utterances"] == 120 and peaks[2] - peaks[1] < 80 * 2000


def test_the_python_call_gives_what_the_command_does(trained):
    write(random_lattices(3, 5))
    model, options = load("run", **CPU), {"words": "words.txt", "acoustic_scale": 0.5}
    best, found = model.rescore_lattices("lat.ark", lm_weight=0.9, **options)
    assert found | {"best": best} == rescored("--lm-weight=0.9")[0]
    for wrong, cause in (
        ({"lm_wieght": 1}, "lm_weight"),
        ({"lm_weight": -1}, "from 0 to"),
        ({"merge": 0}, "1 or more"),
        ({"lm_weight": math.nan}, "nan"),
    ):
        with pytest.raises(InputError, match=cause):
            model.rescore_lattices("lat.ark", **options, **wrong)


def test_the_model_may_have_another_letter_case_but_not_the_first_passs(trained):
    write(random_lattices(3, 5))
    upper = re.sub(r"(?<=\s)([abcdé]|zebra)(?=\s)", lambda word: word[0].upper(), arpa())
    Path("upper.arpa").write_text(upper, "utf-8")
    assert "upper.arpa lacks the lattices' word" in refusal(
        "rescore", "run", "lat.ark", "--ngram=upper.arpa", *KALDI
    )
    lower = report("rescore", "run", "lat.ark", *KALDI)
    Path("words.txt").write_text(Path("words.txt").read_text("utf-8").upper(), "utf-8")
    upper = report("rescore", "run", "lat.ark", *KALDI)["best"]
    assert lower["changed"] and upper == {key: text.upper() for key, text in lower["best"].items()}


def test_an_ngram_that_cannot_be_the_first_passes_is_named(trained):
    write(random_lattices(3, 5))
    fewer = {word: entry for word, entry in UNIGRAMS.items() if word != "c"}
    Path("lm.arpa").write_text(arpa(fewer), "utf-8")
    command = "rescore", "run", "lat.ark", "--ngram=lm.arpa", *KALDI
    assert "lacks the lattices' word 'c'" in refusal(*command)
    del fewer["<unk>"]
    Path("lm.arpa").write_text(arpa(fewer), "utf-8")
    assert "lacks the lattices' word 'c'" in refusal(*command)
    assert "is not for lattices" in refusal(*command, "--ngram-weight=0.3")


def test_an_unknown_word_pays_for_its_spelling(trained):
    unknown, known = (Opened.network().total(load("run", **CPU), [word]) for word in ("zebra", "c"))
    for lead, best in (-0.1, "c"), (0.1, "zebra"):  # of the unknown word
        arcs = [Arc(0, 1, "zebra", 0, 0, ()), Arc(0, 1, "c", 0, lead + known - unknown, ())]
        write({"u": [*arcs, Arc(1, None, "<eps>", 0, 0, ())]})
        assert rescored()[0]["best"] == {"u": best}


def test_tuning_on_one_rare_word_does_not_reward_unknown_words(trained):
    arcs = [Arc(0, 1, "zebra", 0, 9, ()), Arc(0, 1, "a", 0, 0, ()), Arc(1, None, "<eps>", 0, 0, ())]
    write({"u": arcs, "v": [arcs[0]._replace(acoustic=-30), *arcs[1:]]})
    write_references({"u": ["zebra"], "v": ["zebra"]})
    found = rescored("--tune=lat.ark", "--tune-ref=ref")[0]
    assert [found[name] for name in ("lm_weight", "oov_penalty")] == approx([0.5, 0], abs=0.05)
