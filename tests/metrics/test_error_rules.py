"""What counts as an error in a transcript."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, refusal
from series import write_corpus

from nnlm import build, load, rescore
from nnlm.metrics.errors import ErrorRules
from nnlm.requests.shared import ErrorOptions

pytestmark = pytest.mark.usefixtures("project")

SYMBOLS = ["[noise]", "ab", "AB", "cd", "abc", "d", "天气", "天汽"]


@pytest.fixture
def said():
    """Makes a corpus with this reference, and a model that says this hypothesis on it."""

    def prepare(reference, hypothesis):
        frames = np.eye(9)[[column for word in hypothesis.split() for column in (SYMBOLS.index(word) + 1, 0)]]
        targets = np.array([SYMBOLS.index(word) for word in reference.split()])
        write_corpus("train.h5", vocabularies={"targets": SYMBOLS}, features=[frames], targets=[targets])
        Path("config.yaml").write_text("model: {layers: [{type: ctc}]}\ndata: {train: train.h5}\n")
        model = build("config.yaml", **CPU)
        model.parameters = np.append(9 * np.eye(9), np.zeros(9))
        model.save("model.h5")

    return prepare


@pytest.mark.parametrize(
    ("options", "errors", "words"),
    [
        ([], 3, 3),
        (["--fold-case"], 2, 3),
        (["--ignore=[noise]"], 1, 2),
        (["--ignore=[NOISE]", "--fold-case"], 0, 2),
    ],
)
def test_words_can_be_ignored_and_case_folded(said, options, errors, words):
    said("ab cd [noise]", "[noise] AB cd")
    found = evaluate("model.h5", "train.h5", *options)
    assert (found["errors"], found["targets"], found["accuracy"]) == (errors, words, 0 if errors else 100)


def test_characters_are_counted_without_spaces(said):
    said("ab cd d", "abc d")
    assert evaluate("model.h5", "train.h5", "--error-unit=char")["word_error_rate"] == approx(100 / 5)
    assert (
        "character error rate 20.00%"
        in nnlm("eval", "model.h5", "train.h5", "--error-unit=char", *ONE_CORE).stdout
    )


@pytest.mark.parametrize(("start", "units", "name"), [("", 2, "char"), ("abc ", 3, "mixed")])
def test_chinese_words_are_counted_by_character(said, start, units, name):
    said(f"{start}天气", f"{start}天汽")
    found = evaluate("model.h5", "train.h5")
    assert (found["word_error_rate"], found["error_unit"]) == (approx(100 / units), name)
    assert load("model.h5", **CPU).evaluate("train.h5")["error_unit"] == name


def test_options_that_do_not_apply_are_refused(said, trained):
    said("ab", "ab")
    assert "no ctc output" in refusal("eval", "run", "--fold-case", *ONE_CORE)
    assert "for language models" in refusal("eval", "model.h5", "train.h5", "--oov-penalty=1", *ONE_CORE)


@pytest.mark.parametrize("unit", ["auto", "word", "char"])
@pytest.mark.parametrize("fold_case", [False, True])
def test_equal_text_is_equal(unit, fold_case):
    words = ["Tiếng", "việt", "한국어", "がっこう", "[ríe]", "ᾳ̈"]
    rules = ErrorRules(
        ErrorOptions(error_unit=unit, ignore=[unicodedata.normalize("NFD", "[ríe]")], fold_case=fold_case)
    )
    expected = rules.units(words)
    assert "[" not in "".join(expected) and "việt" in "".join(expected)
    assert rules.units(unicodedata.normalize("NFD", word) for word in words) == expected
    for space in "\u00a0\u3000\u200b":
        assert rules.units([space.join(words)]) == expected


@pytest.mark.parametrize(
    ("text", "units", "name"),
    [
        ("don't <unk> 한국어", "don't <unk> 한국어", "word"),
        ("今天<unk> 天气", "今 天 <unk> 天 气", "char"),
        ("ラーメンが", "ラ ー メ ン が", "char"),
        ("𠮷𠮷々ｶﾅ", "𠮷 𠮷 々 ｶ ﾅ", "char"),
        ("កខ ကခ", "ក ខ က ခ", "char"),
        ("ไทย", "ไ ท ย", "char"),
        ("用iPhone 15拍", "用 iPhone 15 拍", "mixed"),
    ],
)
def test_the_default_unit_follows_the_script(text, units, name):
    rules = ErrorRules(ErrorOptions())
    assert (rules.units(text.split()), rules.unit_of([text])) == (units.split(), name)


@pytest.mark.parametrize(
    ("one", "other", "errors", "ignored"),
    [
        ("see him", "See him.", 0, ["letter case", "punctuation"]),
        ("SEE HIM", "see him", 0, ["letter case"]),
        ("it's well known", "\u201cit\u2019s well-known \u2014\u201d,", 0, ["punctuation"]),
        ("we'll pay 3.5", "Well, pay 35.", 2, ["letter case", "punctuation"]),
        ("mr. li <UNK> left", "Mr. Li <UNK> left.", 0, ["letter case", "punctuation"]),
        ("你好 世界", "你好\uff0c世界\u3002", 0, ["punctuation"]),
        ("See Him", "See him.", 1, ["punctuation"]),
        ("see him!", "See him.", 1, ["letter case"]),
        ("See Him!", "See him.", 1, []),
        ("boys' uh-huh", "boys uh huh", 3, []),
        ("mr. li's well-known", "mr li\u2019s well known", 3, []),
        ("b a: t", "b a t", 1, []),
        ("5 degrees, $50 in C.", "-5 degrees 50% in c++", 3, ["letter case", "punctuation"]),
        ("(a&b) [noise], 5-6 .5.", "a&b [noise] 5 6 5", 1, ["punctuation"]),
    ],
)
def test_a_search_ignores_what_only_one_side_has(one, other, errors, ignored):
    for reference, hypothesis in (one, other), (other, one):
        line = {"id": "u", "hypotheses": [{"text": hypothesis, "score": 0}], "reference": reference}
        Path("lists.jsonl").write_text(json.dumps(line))
        found = rescore("lists.jsonl")
        assert (found.errors_after, found.ignored, found.best) == (errors, ignored, {"u": hypothesis})
        assert (f"{' and '.join(ignored)} ignored" in found.summary()) == bool(ignored)
        assert rescore("lists.jsonl", strict=True).ignored == []
        assert len(rescore("lists.jsonl", fold_case=True, ignore_punctuation=True).ignored) == 2


def test_a_stray_capital_does_not_make_references_cased():
    rules = ErrorRules(ErrorOptions(ignore=["uh"])).relaxed_for(["on TV", *["so"] * 20], ["So."] * 21)
    assert rules.units(["Uh,", "on", "TV."]) == ["on", "tv"]


@pytest.mark.parametrize("stray", ["on TV", "yes mr.", "well, no"])
def test_one_utterance_does_not_relax_the_rules_of_a_set(stray):
    plain = ["so"] * 30
    for sides in ([stray, *plain], plain), (plain, [stray, *plain]):
        assert ErrorRules(ErrorOptions()).relaxed_for(*sides).disregarded == []


def test_an_ignored_word_may_have_capitals_and_punctuation():
    options, words = ErrorOptions(ignore=["uh", "%hes", "a-"]), ["Uh,", "a", "%hes,", "huh", "a-", "uh-oh"]
    assert ErrorRules(options).spoken(words) == ["a", "huh", "uh-oh"]
    assert ErrorRules(options, strict=True).spoken(words) == ["Uh,", "a", "%hes,", "huh", "uh-oh"]
    assert ErrorRules(options).relaxed_for(["so"], ["So."]).units(words) == ["a", "huh", "oh"]


def test_references_of_other_speech_are_pointed_out():
    line = {"id": "u", "hypotheses": [{"text": "a " * 100, "score": 0}], "reference": "b " * 100}
    assert "choices have 100% errors" in nnlm("rescore", "-", stdin=json.dumps(line)).stderr


def test_a_lattices_oracle_is_counted_as_its_best_path(trained):
    Path("words").write_text("<eps> 0\na 1\nb 2\n")
    Path("lat.ark").write_text("u \n0 1 1 1,0,\n0 1 2 50,0,\n1\n\n")
    Path("ref").write_text("u B.\n")
    found = load("run", **CPU).rescore("lat.ark", words="words", ref="ref", acoustic_scale=1)
    assert (found.errors_after, found.errors_oracle) == (1, 0)
