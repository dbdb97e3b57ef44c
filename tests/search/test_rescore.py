import gzip
import math
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from edit_distance import distance
from language_rig import UNIGRAMS, Opened, arpa, large_arpa
from runs import ONE_CORE, nnlm, refusal, report

from nnlm.api.model import load
from nnlm.formats.nbest import FirstPass, Hypothesis, open_nbest
from nnlm.formats.nbest_files import read_nbest
from nnlm.metrics.errors import ErrorRules
from nnlm.requests.shared import ErrorOptions
from nnlm.search.tally import Outcome, References, Tally, gain_interval

pytestmark = pytest.mark.usefixtures("project")

SMALL = {
    "text": "x-1-10 a b\nx-1-9 a c\ny-1\ny-2 <s> d </s>\n",
    "ac_cost": "y-2 0\nx-1-9 1\nx-1-10 0.5\ny-1 2\n",
    "ref": "y d\nx-1 a b\n",
}


def write(folder, files):
    Path(folder).mkdir()
    for name, text in files.items():
        if text is not None:
            Path(folder, name).write_text(text, "utf-8")


@pytest.fixture
def lists():
    """Random lists of (words, ac_cost, lm_cost) and references, in `kaldi` (shuffled) and in `srilm`."""
    random = np.random.default_rng(0)

    def sentence():
        return random.choice(["a", "b", "c", "é", "zz"], random.integers(6)).tolist()

    lists = {
        f"s-{n:02}": [(sentence(), *random.uniform(0, 9, 2).tolist()) for _ in range(random.integers(1, 13))]
        for n in range(30)
    }
    references = {key: sentence() for key in lists}
    ref = {"ref": "".join(f"{key} {' '.join(words)}\n" for key, words in references.items())}
    rows = [
        (f"{key}-{k}", " ".join(w), *costs) for key in lists for k, (w, *costs) in enumerate(lists[key], 1)
    ]
    tables = {
        name: "".join(f"{rows[i][0]} {rows[i][column]}\n" for i in random.permutation(len(rows)))
        for column, name in enumerate(("text", "ac_cost", "lm_cost"), 1)
    }
    write("kaldi", tables | ref)
    write("srilm", ref)
    for key, each in lists.items():
        lines = [f"{-ac / math.log(10)} {-lm / math.log(10)} {len(w)} {' '.join(w)}\n" for w, ac, lm in each]
        Path("srilm", f"{key}.score.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return lists, references


@pytest.mark.parametrize(("folder", "normalized"), [("kaldi", True), ("srilm", True), ("kaldi", False)])
def test_choices_and_error_rates_match_a_plain_computation(trained, lists, folder, normalized):
    lists, references = lists
    model, opened = load("run", device="cpu", threads=1), Opened.network()

    def total(hypothesis):
        words, ac, lm = hypothesis
        score = opened.total(model, words, normalized=normalized)
        return ac - 0.7 * score + 0.4 * lm - 1.5 * len(words) + 2 * words.count("zz")

    def wer(choose):
        errors = sum(distance(references[key], choose(key)[0]) for key in lists)
        return pytest.approx(100 * errors / sum(map(len, references.values())))

    best = {key: min(each, key=total) for key, each in lists.items()}
    options = ["--lm-weight=0.7", "--lm-cost-weight=0.4", "--word-penalty=-1.5", "--oov-penalty=2"]
    found = report(
        "rescore", "run", folder, "-o", "best", *options, *["--unnormalized"][normalized:], *ONE_CORE
    )
    assert Path("best").read_text("utf-8").splitlines() == [" ".join([key, *best[key][0]]) for key in lists]
    assert found["wer_before"] == wer(lambda key: lists[key][0])
    assert found["wer_after"] == wer(best.get)
    assert found["wer_oracle"] == wer(
        lambda key: min(lists[key], key=lambda h: distance(references[key], h[0]))
    )
    assert found["changed"] == sum(best[key][0] != lists[key][0][0] for key in lists)


def test_tuning_keeps_given_weights_and_prints_options_that_repeat_it(trained, lists):
    command = ["rescore", "run", "kaldi", *ONE_CORE]
    weights, *lines = nnlm(*command, "--tune=srilm", "--oov-penalty=0.123").stdout.splitlines()
    assert weights.endswith("--oov-penalty 0.123")
    assert lines[0].startswith("srilm (tuning set)")
    assert lines[1] == lines[3]
    assert nnlm(*command, *weights.split()[1:]).stdout.splitlines() == [weights, *lines[2:]]


def test_hypotheses_go_to_standard_output_without_references(trained):
    write("lists", SMALL | {"ref": None})
    command = ["rescore", "run", "lists", "--lm-weight=0", *ONE_CORE]
    assert nnlm(*command).stdout == "x-1 a b\ny d\n"
    found = report(*command)
    assert (found["best"], found["wer_after"]) == ({"x-1": "a b", "y": "d"}, None)
    Path("truth").write_text(SMALL["ref"].upper().replace("X", "x").replace("Y", "y"))
    assert [report(*command, "--ref=truth", *more)["wer_after"] for more in ([], ["--strict"])] == [0, 100]
    assert nnlm(*command, "--ref=truth", "--fold-case", "-o", "-").stdout == "x-1 a b\ny d\n"


@pytest.mark.parametrize(("unigrams", "best"), [("-1 a\n-3 b", "a"), ("-3 a\n-1 b", "b")])
def test_an_ngram_with_all_the_weight_decides(trained, unigrams, best):
    text = "\\data\\\nngram 1=5\nngram 2=1\n\n\\1-grams:\n-9 <unk>\n-99 <s> 0\n-1 </s>\n"
    text += f"{unigrams}\n\n\\2-grams:\n-1 <s> </s>\n\n\\end\\\n"
    Path("lm.arpa").write_text(re.sub(r"(?<=\d) | (?=0)", "\t", text))
    Path("u").write_text("0 0 1 a\n0 0 1 b\n")
    found = report("rescore", "run", "u", "--ngram=lm.arpa", "--ngram-weight=1", *ONE_CORE)
    assert (found["best"], found["ngram_weight"]) == ({"u": best}, 1)


def test_one_srilm_file_is_looked_up_in_all_references():
    write("lists", {"y.nbest": "-1 -2 1 <s> -pau- d </s>\r\n\r\n-3 0 0\r\n", "ref": SMALL["ref"]})
    found = read_nbest(Path("lists/y.nbest"), Path("lists/ref"))
    assert found.lists == {"y": [("d", math.log(10), 2 * math.log(10)), ("", 3 * math.log(10), 0)]}
    assert found.references["y"] == "d"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SMALL | {"ac_cost": None}, "has no ac_cost"),
        (
            SMALL | {"text": SMALL["text"] + "y-1 a\n"},
            "text, line 5: the key 'y-1' is also at bad/text, line 3",
        ),
        (SMALL | {"text": SMALL["text"] + "y-01 a\n"}, "text, line 5: 'y-01' has the same rank"),
        (SMALL | {"text": "y a\n"}, "text, line 1: the key 'y' does not end in"),
        (SMALL | {"text": SMALL["text"] + "y-3 a\n"}, "text, line 5: 'y-3' is not in bad/ac_cost"),
        (SMALL | {"lm_cost": SMALL["ac_cost"] + "z-1 1\n"}, "lm_cost, line 5: 'z-1' is not in bad/text"),
        (SMALL | {"ac_cost": "y-1 nan\n"}, "ac_cost, line 1: 'nan' is not a finite number"),
        ({"u": "-1e308 -2 1 a\n"}, "u, line 1: '-1e308' is not a finite number"),
        (SMALL | {"ac_cost": "y-1 1,5\n"}, "ac_cost, line 1: '1,5' is not a finite number"),
        (SMALL | {"ref": "x-1 a\n"}, "text, line 3: 'y' is not in bad/ref"),
        (SMALL | {"ref": "y\nx-1\n"}, "ref has no words"),
        (SMALL | {"ref": None}, "no references to tune on"),
        ({"u": "-1 -2 1 a\n-1 -inf 1 b\n"}, "u, line 2: '-inf' is not a finite number"),
        ({"u": "-1 -2 a b\n"}, "u, line 1 is not SRILM's"),
        ({"u": "NBestList1.0\n(-5) a\n"}, "Decipher"),
        ({"u": "-1 -2 0\n", "u.score": "-1 -2 0\n"}, "both for 'u'"),
    ],
)
def test_bad_lists_are_refused(trained, files, message):
    write("good", SMALL)
    write("bad", files)
    assert message in refusal("rescore", "run", "good", "--tune=bad", "-o", "best")


@pytest.mark.parametrize("spell", [str, str.capitalize, str.upper])
def test_a_lower_case_model_judges_punctuated_hypotheses_by_their_words(spell):
    Path("lm.arpa").write_text(arpa({**UNIGRAMS, "see": (-1, 0), "him": (-1, 0), "hymn": (-4, 0)}), "utf-8")
    found = report(
        "rescore", "lm.arpa", *one_list([spell("see hymn."), spell("see him.")], "see him")[2:], "-o-"
    )
    assert (found["best"], found["errors_before"], found["errors_after"]) == ({"u": spell("see him.")}, 1, 0)


def test_an_input_is_not_overwritten(trained):
    write("lists", SMALL)
    assert "also an input" in refusal(
        "rescore", "run", "lists", "--lm-weight=1", "-o", "lists/text", *ONE_CORE
    )


def test_the_interval_matches_the_normal_approximation():
    saved = np.random.default_rng(0).integers(-1, 3, 900)
    mean, margin = 10 * saved.mean(), 1.96 * 10 * saved.std() / 30
    assert gain_interval(saved, np.full(900, 10)) == pytest.approx([mean - margin, mean + margin], abs=0.07)


def one_list(hypotheses, reference):
    text = "".join(f"u-{rank} {words}\n" for rank, words in enumerate(hypotheses, 1))
    costs = "".join(f"u-{rank} {rank}\n" for rank in range(1, len(hypotheses) + 1))
    write("one", {"text": text, "ac_cost": costs, "ref": f"u {reference}\n"})
    return ["rescore", "run", "one", *ONE_CORE]


def test_chinese_is_counted_by_character(trained):
    command = [*one_list(["今天 天汽 很好", "今天 天气 很好"], "今天天气很好"), "--lm-weight=0"]
    found = report(*command)
    assert found == report(*command, "--error-unit=char")
    assert [found[name] for name in ("errors_after", "words", "wer_oracle")] == [1, 6, 0]
    result = nnlm(*command)
    assert "CER 16.67% before" in result.stdout and "6 characters" in result.stdout
    assert report(*command, "--error-unit=word")["words"] == 1


def test_latin_words_among_characters_count_as_words(trained):
    command = [*one_list(["打开 wife 设置"], "打开wifi设置"), "--lm-weight=0"]
    found = report(*command)
    assert [found[name] for name in ("errors_after", "words", "error_unit")] == [1, 5, "mixed"]
    assert "MER 20.00% before" in nnlm(*command).stdout


def test_ignored_words_count_neither_in_scores_nor_in_errors(trained):
    command = [
        *one_list(["d d [noise]", "a [laugh] b [LAUGH] c"], "[laugh] A b c"),
        "--lm-weight=5",
        "--oov-penalty=99",
    ]
    assert report(*command, "-o", "best")["changed"] == 0
    found = report(*command, "--ignore=[laugh]", "--ignore=[noise]", "--fold-case", "-o", "best")
    assert [found[name] for name in ("words", "errors_before", "errors_after")] == [3, 3, 0]
    assert Path("best").read_text() == "u a [laugh] b [LAUGH] c\n"
    everything = [f"--ignore={word}" for word in ("[laugh]", "A", "b", "c")]
    assert "has no words that count" in refusal(*command, *everything)


def test_references_without_a_list_are_refused_unless_they_are_counted_or_skipped(trained):
    write("plain", SMALL)
    write("extra", SMALL | {"ref": SMALL["ref"] + "z a\nzz b c\n"})
    more = {"text": "z-1\nzz-1\n", "ac_cost": "z-1 0\nzz-1 0\n", "ref": "z a\nzz b c\n"}
    write("empty", {name: SMALL[name] + more[name] for name in SMALL})
    command = "rescore", "run", "--lm-weight=0.3", *ONE_CORE
    for arguments in ["extra", "-o", "best"], ["plain", "--tune=extra"]:
        message = refusal(*command, *arguments)
        assert "2 of the 4 references in extra/ref ('z'; 'zz')" in message and "--missing skip" in message
    skipped, counted = (report(*command, "extra", f"--missing={each}") for each in ("skip", "deletions"))
    assert skipped == report(*command, "plain") | {"data": "extra", "missing": 2}
    sizes = {"data": "extra", "utterances": 2, "hypotheses": 4, "missing": 2, "missing_words": 3}
    assert counted == report(*command, "empty") | sizes
    assert "2 missing (3 deletions)" in nnlm(*command, "extra", "--missing=deletions").stdout
    assert report(*command, "plain", "--tune=extra", "--missing=deletions")["tune"]["words"] == 6


def test_only_a_file_that_is_named_after_its_utterance_is_no_set(trained):
    write("lists", {"y.nbest": "-1 -2 1 d\n"})
    Path("ref").write_text(SMALL["ref"])
    assert report("rescore", "run", "lists/y.nbest", "--ref=ref", *ONE_CORE)["wer_after"] == 0
    Path("words.txt").write_text("<eps> 0\nd 1\n")
    Path("lat.ark").write_text("y \n0 1 1 1,2,3\n1\n\n")
    for arguments in ["lists"], ["lat.ark", "--words=words.txt", "--acoustic-scale=1", "-o", "best"]:
        assert "('x-1')" in refusal("rescore", "run", *arguments, "--ref=ref", *ONE_CORE)


def test_the_reports_weights_repeat_a_search_with_a_fitted_ngram(trained, lists):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    model = load("run", device="cpu", threads=1)
    fitted = model.rescore("kaldi", ngram="lm.arpa", ngram_fit="valid.txt", lm_weight=2, lm_cost_weight=1)
    again = model.rescore("kaldi", ngram="lm.arpa", **fitted.weights)
    assert again == fitted and again.best == fitted.best and again.ngram_weight != 0.5


def test_a_negative_weight_subtracts_the_first_passs_model(trained):
    command = [*one_list(["a", "b"], "b"), "--lm-weight=0"]
    Path("one/lm_cost").write_text("u-1 1\nu-2 7\n")
    assert [report(*command, f"--lm-cost-weight={x}")["errors_after"] for x in (-0.1, -0.2)] == [1, 0]


def test_an_unknown_word_pays_for_its_spelling(trained):
    command = one_list(["zz", "d d d d d"], "a")
    model = load("run", device="cpu", threads=1)
    unknown, known = (Opened.network().total(model, words) for words in (["zz"], "ddddd"))
    for lead, changed in (-0.1, 1), (0.1, 0):  # of the unknown word
        Path("one/ac_cost").write_text(f"u-1 0\nu-2 {0.5 * (lead + known - unknown)}\n")
        assert report(*command, "--lm-weight=0.5")["changed"] == changed
    assert report(*command, "--lm-weight=0.5", "--oov-penalty=0.1")["changed"] == 1


def ranked_lists(lm_weight, word_penalty=0.0):
    """As a first pass with these weights would write them."""
    random = np.random.default_rng(0)

    def hypothesis():
        text = " ".join(random.choice([*"abcd"], random.integers(1, 5)))
        return Hypothesis(text, *random.uniform(0, [9 * lm_weight, 9]).round(4).tolist())

    def total(each):
        return each.ac_cost + lm_weight * each.lm_cost + word_penalty * len(each.text.split())

    with open_nbest(Path("ranked"), None) as writer:
        writer.write_first_pass(FirstPass(lm_weight, word_penalty))
        for number in range(40):
            writer.write(f"u{number}", sorted((hypothesis() for _ in range(8)), key=total))
    return ["rescore", "run", "ranked", *ONE_CORE]


def test_untuned_weights_keep_the_first_passs_model(trained):
    command = ranked_lists(0.4, -1.0)
    assert report(*command, "--lm-weight=0")["changed"] == 0
    assert [
        report(*command)[name] for name in ("lm_weight", "lm_cost_weight", "word_penalty", "oov_penalty")
    ] == [0.2, 0.2, -1, 0]
    assert report(*command, "--lm-weight=5")["lm_cost_weight"] == 0.2
    Path("ranked/first_pass").write_text("lm-weight 1\n")
    assert "first_pass, line 1: 'lm-weight' is neither" in refusal(*command)


@pytest.mark.parametrize("lm_weight", [0.3, 12])
def test_the_ranks_show_a_first_passs_weight_that_is_not_stated(trained, lm_weight):
    command = ranked_lists(lm_weight)
    Path("ranked/first_pass").unlink()
    assert report(*command, "--lm-weight=0")["changed"] == 0
    found = report(*command)
    assert found["lm_weight"] == found["lm_cost_weight"] == pytest.approx(lm_weight / 2, rel=0.02)
    Path("ranked/lm_cost").unlink()
    assert "give --tune, or --lm-weight" in refusal(*command)


@pytest.mark.parametrize(
    ("saved", "has_interval"),
    [([1], False), ([1] * 9 + [0] * 99, False), ([1] * 30, False), ([1] * 10 + [0], True)],
)
def test_an_interval_needs_enough_utterances_that_differ(saved, has_interval):
    truths = {f"u{number}": "a " * 8 for number in range(len(saved))}
    before = {key: "a " * (8 - count) for key, count in zip(truths, saved, strict=True)}
    assert (tallied(truths, before).gain_interval is not None) == has_interval


def tallied(truths, before):
    """The report of a search that finds each reference."""
    references = References(truths, "ref", ErrorRules(ErrorOptions()), "refuse")
    tally = Tally(SimpleNamespace(name="set", references=references, list_size=None, facts=dict))
    for key, text in truths.items():
        tally.add(Outcome(key, before[key], [text], {}))
    return tally.report()


def test_the_report_does_not_depend_on_the_order_of_the_utterances():
    rng = np.random.default_rng(7)
    truths = {f"u{number}": "a " * rng.integers(1, 30) for number in range(20)}
    before = {key: text[: rng.integers(len(text) - 1)] for key, text in truths.items()}
    found = tallied(truths, before)
    assert found.gain_interval and found == tallied(dict(reversed(truths.items())), before)


def test_one_utterance_gets_no_interval(trained):
    assert "(too few changes for an interval)" in nnlm(*one_list(["a", "b"], "b")).stdout


@pytest.mark.parametrize("options", [[], ["--context"]])
def test_tuning_on_one_rare_word_does_not_reward_unknown_words(options):
    Path("lm.arpa").write_text(large_arpa(), "utf-8")
    found = report("rescore", "lm.arpa", *one_list(["a b", "a zz"], "a zz")[2:], "--tune=one", *options)
    assert [found[name] for name in ("lm_weight", "oov_penalty")] == pytest.approx([0.3, 1.2], rel=0.1)


def test_a_tuning_set_without_unknown_words_leaves_them_their_cost():
    Path("lm.arpa").write_text(large_arpa(), "utf-8")
    command = "rescore", "lm.arpa", *one_list(["a b", "a c"], "a c")[2:]
    assert report(*command, "--tune=one", "--lm-weight=2")["oov_penalty"] == 8


def test_a_weight_that_the_tuning_set_cannot_tell_is_asked_for(trained):
    write("plain", SMALL)
    assert "or give --lm-cost-weight" in refusal(*ranked_lists(0.4), "--tune=plain")


def test_words_that_the_model_cannot_judge_are_refused(trained):
    assert "lacks 100% of the words" in refusal(*one_list(["17 4 " * 25, ""], "17"))


def test_scores_in_place_of_costs_are_refused(trained):
    command = one_list(["a"] * 11, "a")
    Path("one/ac_cost").write_text("".join(f"u-{rank} {-rank}\n" for rank in range(1, 12)))
    assert "negate them" in refusal(*command, "--lm-weight=1")


def test_a_word_that_the_mixed_in_ngram_knows_pays_no_oov_penalty(trained):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    command = [*one_list(["zebra", "yak", "<unk>", "a"], "zebra"), "--lm-weight=0", "--oov-penalty=9", "-o-"]
    assert report(*command)["best"] == {"u": "a"}
    assert report(*command, "--ngram=lm.arpa")["best"] == {"u": "zebra"}


@pytest.mark.parametrize("name", ["best.ctm", "best.json.gz"])
def test_a_suffix_of_another_format_is_refused(trained, name):
    assert "end it in .txt" in refusal(*one_list(["a"], "a"), "-o", name)


def test_tuning_subtracts_what_the_recognizer_wrongly_prefers():
    """Its transcripts had too many `c`, so it takes `d` for that. To the language model the two are alike."""
    Path("lm.arpa").write_text(arpa(UNIGRAMS | {"c": (-1, 0)}), "utf-8")
    Path("own.arpa").write_text(arpa(UNIGRAMS | {"c": (-0.1, 0)}), "utf-8")
    rows = [(f"u{n}-{k}", word, k / 2) for n in range(60) for k, word in enumerate("cd", 1)]
    files = {
        name: "".join(f"{row[0]} {row[at]}\n" for row in rows) for at, name in ((1, "text"), (2, "ac_cost"))
    }
    write("biased", files | {"ref": "".join(f"u{n} d\n" for n in range(60))})
    command = "rescore", "lm.arpa", "biased", "--lm-weight=0.3", "--subtract=own.arpa"
    assert report(*command)["errors_after"] == 60
    tuned = report(*command, "--tune=biased")
    assert tuned["errors_after"] == 0 and tuned["subtract_weight"] > 0.5 / (0.9 * math.log(10))
