"""Finding a model's units, and scoring words in them, against a listing of every cut."""

import string
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, UNIGRAMS, arpa
from pytest import approx
from units_rig import KINDS, cuts, random_texts, split_texts, summed, write_ngram

import nnlm
from nnlm.api.scoring import language_model
from nnlm.lm import segmented
from nnlm.lm.base import Tree
from nnlm.lm.cuts import Edges, Gap
from nnlm.lm.open_vocabulary import Recognizer, open_vocabulary
from nnlm.lm.segmented import in_own_units

pytestmark = pytest.mark.usefixtures("project")

PROSE = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs"] * 5


def opened(model, words=(), symbols=()):
    """With the model's own scores, of which the searches would give a share to unknown words."""
    found = open_vocabulary(model, Recognizer(words, tokens=symbols))
    found.log_kept = 0.0
    return found


def totals(model, texts, state=None):
    scored = model.score_sentences([state or model.start()] * len(texts), map(str.split, texts))
    return np.add.reduceat(scored.log_probs, scored.bounds[:-1])


def word_by_word(model, text):
    total, states = 0, [model.start()]
    for at, word in enumerate([*text.split(), "</s>"]):
        log_probs, _, states = model.score_words(Tree(states, [0], [word]), [at == 0], [1])
        total += log_probs.item()
        hash(states[0])
    return total


@pytest.mark.parametrize("name", KINDS)
def test_a_text_gets_the_sum_of_its_cuts(name, unpruned):
    kind = KINDS[name]
    model, texts = opened(write_ngram(split_texts(kind))), random_texts(kind, 20, 1)
    expected = list(map(summed(kind), texts))
    assert totals(model, texts) == approx(expected, abs=1e-4)
    assert [word_by_word(model, text) for text in texts] == approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", KINDS)
def test_pruning_loses_little_and_any_text_has_a_score(name):
    kind = KINDS[name]
    model, texts = opened(write_ngram(split_texts(kind))), random_texts(kind, 20, 2)
    assert totals(model, texts) == approx(list(map(summed(kind), texts)), abs=0.2)
    odd = ["", "z", "az za", "<unk> a [noise]", "雨", "a雨a 天", "\x01 ß"]
    assert totals(model, odd) == approx([word_by_word(model, text) for text in odd])
    assert np.isfinite(totals(model, odd)).all() and model.knows("a") and not model.knows("<unk>")


@pytest.mark.parametrize("name", ["closed letters", "sentencepiece", "subword-nmt", "bytes", "chinese words"])
@pytest.mark.parametrize("backward", [False, True])
def test_a_network_of_split_text_gets_that_sum_too(name, backward, unpruned):
    kind = KINDS[name]
    Path("train.txt").write_text("".join(" ".join(each) + "\n" for each in split_texts(kind)), "utf-8")
    network = nnlm.build("config.yaml", [f"data.reverse={backward}"], **CPU)
    network.parameters = np.random.default_rng(0).normal(0, 0.4, len(network.parameters))
    texts = random_texts(kind, 6, 3, most_words=2)
    if name == "closed letters":  # random weights cannot show where the boundary goes
        edges = Edges(first=Gap.SPACE) if backward else Edges(last=Gap.SPACE)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(segmented, "_edges", lambda *_: edges)
            model = opened(language_model(network))
    else:
        model = opened(language_model(network))
    expected = [np.logaddexp.reduce(network.score(map(" ".join, cuts(kind, text)))) for text in texts]
    assert totals(model, texts) == approx(expected, abs=1e-4)


def test_a_character_that_is_only_part_of_words_is_a_rare_word():
    model = opened(write_ngram([["葡萄", "好"], ["好", "葡萄"]] * 9))
    whole, part, unknown = totals(model, ["葡萄好", "萄好", "雨好"])
    assert whole > part + 3 and model.knows("萄") and not model.knows("雨") and np.isfinite(unknown)


@pytest.mark.parametrize("units", ["words", "chars", "unspaced-chars", "{type: sentencepiece, size: 14}"])
def test_no_score_depends_on_where_chinese_was_cut(units):
    Path("train.txt").write_text("今天 天气 很 好\n用 ab 很 好\n" * 20, "utf-8")
    network = nnlm.build("config.yaml", [f"data.units={units}"], **CPU)
    network.parameters = np.random.default_rng(0).normal(0, 0.4, len(network.parameters))
    model = opened(language_model(network))
    texts = [
        "今天天气用ab雨很好",
        "今 天 天 气 用 ab 雨 很 好",
        "今天 天气 用ab 雨很 好",
        "今 天天 气用 ab雨很好",
    ]
    found = [*totals(model, texts), *(word_by_word(model, text) for text in texts)]
    assert found == approx([found[0]] * 8, abs=1e-4)


def test_letters_without_a_boundary_are_found_by_their_long_sentences():
    ngram = write_ngram(line.replace(" ", "") for line in PROSE)
    model = opened(ngram, symbols=["<pad>", "|", *string.ascii_lowercase])
    assert totals(model, ["the dog"]) == approx(ngram.score_lines(["t h e d o g"]))


@pytest.mark.parametrize(
    "lines",
    [
        [list("0123456789"), list("42")],
        [[str(number)] for number in range(30)],
        [list(word) for word in " ".join(PROSE).split()],  # spelled names
        [["rubout", *word, "enter"] for word in " ".join(PROSE).split()],
        [["HH", "AH", "L", "OW"], ["B", "D", "F", "G", "K", "M", "N", "P", "R", "S", "T", "IY"]],
        [[*" ".join(PROSE).split(), "|", "_", "▁", "##", "@@"]],
    ],
)
def test_short_words_are_not_taken_for_letters(lines):
    ngram = write_ngram(lines * 3)
    assert in_own_units(ngram, [], ["<pad>", "|", *string.ascii_lowercase, *string.digits]) is ngram
    assert in_own_units(ngram, lines[0]) is ngram


@pytest.mark.parametrize("name", [name for name in KINDS if "words" not in name])
def test_hypotheses_in_the_models_own_symbols_are_left_alone(name):
    lines = split_texts(KINDS[name])
    ngram = write_ngram(lines)
    assert in_own_units(ngram, {symbol for line in lines[:9] for symbol in line}) is ngram


@pytest.mark.parametrize("code", [lambda number: chr(100 + number), str])
def test_codes_of_a_recognizers_pieces_are_read_with_its_list(code, unpruned):
    kind = KINDS["sentencepiece"]
    others = [f"▁{first}{second}" for first in "cdefghij" for second in "cdefghij"]  # past U+0085 and U+00A0
    tokens, lines = ["<unk>", *others, *kind.spellings, "<blk>"], [*split_texts(kind), others]
    write_ngram(lines)
    coded = write_ngram([[code(tokens.index(piece)) for piece in line] for line in lines], "coded.arpa")
    texts = random_texts(kind, 9, 4)
    assert totals(opened(coded, symbols=tokens), texts) == approx(list(map(summed(kind), texts)), abs=1e-4)
    said = 30 * np.eye(len(tokens))[[tokens.index("▁ab"), tokens.index("ba")]]
    assert nnlm.Decoder(tokens, ngram=coded).decode(said).lm_cost == approx(-summed(kind)("abba"), abs=1e-3)
    for words, symbols, cause in [
        (["ab"], [], "without the recognizer's list"),
        ([], tokens[:50], "recognizer has 50"),
        ([], [tokens[0], "<blk>", *tokens[1:-1]], "the recognizer's <blk>"),
    ]:
        with pytest.raises(nnlm.InputError, match=cause):
            in_own_units(coded, words, symbols)


def test_a_large_vocabulary_is_still_told_by_its_marks(monkeypatch):
    monkeypatch.setattr(segmented, "_MOST_SMALL_UNITS", 0)
    for name in "sentencepiece", "chinese words":
        assert in_own_units(ngram := write_ngram(split_texts(KINDS[name])), []) is not ngram
    assert in_own_units(ngram := write_ngram(map(str.split, PROSE)), []) is ngram


def test_pieces_of_two_tokenizers_are_refused():
    with pytest.raises(nnlm.InputError, match="more than one way, with ▁ and ##"):
        in_own_units(write_ngram([["▁a", "##b", "c"]]), [])


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("name", ["letters", "sentencepiece"])
def test_a_streamed_network_goes_on_from_the_best_cut(name, mixed, unpruned):
    kind = KINDS[name]
    ngram = write_ngram(split_texts(kind))
    Path("train.txt").write_text(Path("split.txt").read_text("utf-8"), "utf-8")
    network = nnlm.build("config.yaml", ["training.mode=streamed"], **CPU)
    network.parameters = np.random.default_rng(0).normal(0, 0.4, len(network.parameters))
    own = language_model(network, ngram=ngram if mixed else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segmented, "_edges", lambda *_: Edges())
        model = opened(own)
    best = max(cuts(kind, "ab bab"), key=lambda cut: totals(own, [" ".join(cut)]).item())
    (state,), (expected,) = model.after([model.start()], [["ab", "bab"]]), own.after([own.start()], [best])
    summed_after = np.logaddexp.reduce(totals(own, list(map(" ".join, cuts(kind, "aab"))), expected))
    assert totals(model, ["aab"], state) == approx([summed_after], abs=1e-4)
    assert totals(model, ["aab"]) != approx([summed_after], abs=1e-3)


@pytest.mark.parametrize("boundary", ["<sp>", "<SPACE>", "#"])
def test_letters_may_have_any_common_sign_as_their_boundary(boundary):
    ngram = write_ngram([boundary if each == " " else each for each in line] for line in PROSE)
    model = opened(ngram, symbols=["<pad>", "|", *string.ascii_lowercase])
    assert totals(model, ["the dog"]) == approx(ngram.score_lines([f"t h e {boundary} d o g"]))


def test_stray_symbols_leave_a_model_of_words_as_it_is():
    Path("lm.arpa").write_text(arpa(UNIGRAMS | dict.fromkeys(["▁", "北京"], (-7, 0))), "utf-8")
    ngram = nnlm.Ngram("lm.arpa")
    assert in_own_units(ngram, [], ["<pad>", "|", "中", *string.ascii_lowercase]) is ngram


def test_a_stray_capital_does_not_make_a_model_of_letters_cased():
    lines = np.random.default_rng(0).choice(list("||thenodg" + string.ascii_lowercase), (50, 30))
    model = opened(write_ngram([*lines, "a|N"]), ["The", "dog"])
    assert model.clean(["The", "Nod,"]) == ["the", "nod"]


def test_a_weak_or_foreign_model_of_letters_gets_a_low_untuned_weight():
    def untuned(letters, lines):
        ngram = write_ngram(np.random.default_rng(0).choice(list(letters), (lines, 40)), order=4)
        return nnlm.Decoder(["<pad>", "|", *string.ascii_lowercase], ngram=ngram).weights["lm_weight"], ngram

    latin, russian = "||||" + string.ascii_lowercase, "||||a" + "".join(map(chr, range(0x430, 0x449)))
    assert untuned(latin, 5)[0] == 0.05
    weight, ngram = untuned(latin, 1000)
    assert 0.05 < weight == approx(0.3 * (sum(ngram.counts) * 28 / 15e6) ** 0.5, abs=1e-3)
    assert untuned(russian, 1000)[0] < 0.03
