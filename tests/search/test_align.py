"""Forced alignment: against brute force, and on a model that hears exactly what its features say."""

import itertools
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from runs import ONE_CORE, nnlm, refusal
from scipy.special import log_softmax
from test_beam_search import peak_bytes

import nnlm as api
from nnlm.data.text.units import UnitSettings
from nnlm.search.ctc import forced_path as search
from nnlm.search.ctc.forced_path import BLANK, GARBAGE, forced_path, frames_needed
from nnlm.search.ctc.word_times import align_words, find_words

pytestmark = pytest.mark.usefixtures("project")


def spelled(path, blank):
    return [symbol for symbol, _ in itertools.groupby(path) if symbol != blank]


def shrink(monkeypatch, block):
    """So that short utterances are pruned, and traced in parts of parts."""
    for name, value in ("_BLOCK", block), ("_NARROW", 1), ("_PARTS", 3):
        monkeypatch.setattr(search, name, value)


def free_path(log_probs, labels):
    """Where each label is a word."""
    return forced_path(log_probs, labels, np.ones(len(labels) + 1, bool), np.zeros(len(log_probs)))


def aligned(log_probs, labels, spell, seconds):
    return align_words(log_probs, labels, list(find_words(labels, spell)), spell, seconds)


def random_gaps(rng, labels):
    gaps = rng.random(len(labels) + 1) < 0.4
    gaps[[0, -1]] = True
    return gaps


def path_score(path, log_probs, labels, gaps, pause_costs, blank):
    """Of a frame-by-frame path as `forced_path` returns it, or -inf if it breaks a rule."""
    if [each for each, _ in itertools.groupby(path) if each >= 0] != list(range(len(labels))):
        return -np.inf
    score, done = 0.0, 0
    for frame, pause_cost, before, now in zip(log_probs, pause_costs, [BLANK, *path], path, strict=False):
        if now == GARBAGE:
            score += max(frame[blank], frame.max() - search._GARBAGE_FRAME) if gaps[done] else -np.inf
            score -= search._GARBAGE_ENTRY * (before != GARBAGE)
        elif now == BLANK:
            score += frame[blank] - (0 if gaps[done] else pause_cost)
        elif before == now - 1 >= 0 and labels[before] == labels[now]:
            return -np.inf
        else:
            score, done = score + frame[labels[now]], now + 1
    return score


@pytest.mark.parametrize("block", [1, 2, 256])
def test_the_path_is_the_best_of_all(block, monkeypatch):
    shrink(monkeypatch, block)
    monkeypatch.setattr(search, "_GARBAGE_ENTRY", 1.0)
    rng, with_garbage = np.random.default_rng(block), 0
    for _ in range(40):
        blank = int(rng.integers(4))
        labels = rng.choice([each for each in range(3) if each != blank], rng.integers(4))
        frames = min(5, frames_needed(labels) + int(rng.integers(4)))
        log_probs = log_softmax(5 * rng.normal(size=(frames + 1, 4)), axis=1)[:frames]
        given = log_probs, labels, random_gaps(rng, labels), 3 * rng.random(frames), blank
        paths = itertools.product(range(GARBAGE, len(labels)), repeat=frames)
        found = forced_path(*given).tolist()
        assert path_score(found, *given) == pytest.approx(max(path_score(path, *given) for path in paths))
        with_garbage += GARBAGE in found
    assert 5 < with_garbage < 35


def test_a_label_that_is_never_heard_is_still_placed():
    log_probs, labels = np.array([[0, -np.inf, -9]] * 3, np.float32), np.array([1, 2])
    assert sorted(free_path(log_probs, labels)) == [-1, 0, 1]
    log_probs = np.array([[0, -np.inf, -9], [0, -np.inf, -9], [-9, -np.inf, 0], [0, -np.inf, -9]])
    assert free_path(log_probs, labels)[2:].tolist() == [1, -1]  # the rest stay in place


def by_whole_table(log_probs, labels, gaps, pause_costs):
    """The best path's score, by Viterbi without pruning."""
    label, blank, garbage = np.full((3, len(labels) + 1), -np.inf)  # after that many labels
    blank[0], repeats = 0, np.diff(labels, prepend=0) == 0
    for frame, pause_cost in zip(log_probs, pause_costs, strict=True):
        onward = np.max([blank[:-1], garbage[:-1], np.where(repeats, -np.inf, label[:-1])], axis=0)
        blank = np.maximum(blank, label)
        garbage = np.maximum(garbage, np.where(gaps, blank - search._GARBAGE_ENTRY, -np.inf))
        garbage += max(frame[0], frame.max() - search._GARBAGE_FRAME)
        blank += frame[0] - np.where(gaps, 0, pause_cost)
        label[1:] = np.maximum(label[1:], onward) + frame[labels]
    return max(label[-1], blank[-1], garbage[-1])


def recording(rng, frames, width=6):
    """Peaks among blanks, with a wrong one now and then, and what was said."""
    path = rng.integers(1, width, frames) * (rng.random(frames) < 0.4)
    logits = rng.normal(size=(frames, width)) + 8 * np.eye(width)[path] * (rng.random((frames, 1)) < 0.98)
    return log_softmax(logits, axis=1).astype(np.float32), np.array(spelled(path, 0))


MISMATCHES = {
    "none": lambda said: said,
    "a passage is missing": lambda said: np.delete(said, slice(10, 50)),
    "a passage is added": lambda said: np.insert(said, 10, said[:-41:-1]),
    "the halves are swapped": lambda said: np.roll(said, len(said) // 2),
    "another text": lambda said: said[::-1],
    "one letter": lambda said: said[:1],
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_pruning_never_loses_the_best_path(mismatch, monkeypatch):
    shrink(monkeypatch, 7)
    rng = np.random.default_rng(0)
    for _ in range(3):
        log_probs, said = recording(rng, 300)
        labels = MISMATCHES[mismatch](said)
        log_probs, gaps = log_probs.astype(float), random_gaps(rng, labels)
        for scores in log_probs, log_probs.round(), log_probs[: frames_needed(labels) + 2]:  # ties; no room
            given = scores, labels, gaps, rng.random(len(scores)) < 0.1
            found = path_score(forced_path(*given).tolist(), *given, 0)
            assert found == pytest.approx(by_whole_table(*given), abs=1e-7)


def test_a_long_utterance_takes_memory_in_proportion_and_little_more_work(monkeypatch):
    bind, cells = search.bind, []

    def counting(module, name, frames, columns, *rest):
        cells.append(len(frames) * len(columns))
        return bind(module, name, frames, columns, *rest)

    monkeypatch.setattr(search, "bind", counting)
    monkeypatch.setattr(search, "_NARROW", 256)
    costs = []
    for frames in 6000, 24_000:
        log_probs, said = recording(np.random.default_rng(1), frames)
        cells.clear()
        costs.append((peak_bytes(partial(free_path, log_probs, said)), sum(cells)))
    assert (np.divide(*costs[::-1]) < [5.5, 9]).all()  # the whole table grows 16 times


def test_a_long_word_is_not_spelled_again_at_each_letter():
    counts = []

    def spell(labels):
        counts.append(len(labels))
        return ["".join("_ab"[label] for label in labels)]

    (word,) = aligned(np.zeros((400, 3)), [1, 2] * 200, spell, 1).words
    assert word.word == "ab" * 200 and sum(counts) < 4000


def test_pieces_and_bytes_make_words():
    words = ["the", "theme", "hem", "met"]
    trained = UnitSettings(type="sentencepiece", size=10).learn(words, [9] * 4)
    symbols = trained.encode(words)
    assert len(symbols) > len(words)
    heard = np.log(np.eye(len(symbols) + 1)[1:] + 1e-9)
    labels = range(1, len(symbols) + 1)
    found = aligned(heard, labels, lambda own: trained.words(symbols[at - 1] for at in own), 1).words
    assert [each.word for each in found] == words
    assert [each.start + each.duration for each in found] == list(
        np.cumsum([len(trained.split(w)) for w in words])
    )


def clearly_heard(frames, text, symbols="_ abcd"):
    """Align the text with frames of 0.1 s, each given by its symbol. Capitals start words, like pieces."""
    log_probs = log_softmax(12 * np.eye(len(symbols))[[symbols.index(each) for each in frames]], axis=1)

    def spell(labels):
        return re.sub("([A-Z])", r" \1", "".join(symbols[label] for label in labels)).split()

    words, passed_over = aligned(log_probs, [symbols.index(each) for each in text], spell, 0.1)
    spans = [(round(10 * word.start), round(10 * (word.start + word.duration))) for word in words]
    return spans, [word.confidence for word in words], np.round(np.multiply(passed_over, 10)).tolist()


@pytest.mark.parametrize(
    ("frames", "spans", "passed_over"),
    [
        ("ab cd  ___", [(0, 2), (3, 5)], []),
        ("ab cd ______ba ad", [(0, 2), (3, 5)], [[12, 5]]),
        ("ab cd" + 30 * "_" + "ad", [(0, 2), (3, 5)], [[35, 2]]),
        ("ac da ___ab cd", [(9, 11), (12, 14)], [[0, 5]]),
        ("ab db______ca cd", [(0, 2), (14, 16)], [[3, 2], [11, 2]]),
    ],
)
def test_untranscribed_speech_is_passed_over(frames, spans, passed_over):
    assert clearly_heard(frames, "ab cd") == (spans, pytest.approx([1, 1], abs=1e-3), passed_over)


def test_a_word_is_not_stretched_over_a_long_pause_to_a_letter_that_fits_better():
    assert clearly_heard("ab ca" + 30 * "_" + "d", "ab cd")[0] == [(0, 2), (3, 5)]


@pytest.mark.parametrize("said", ["cad", "_____", "cdcda", "acdc", "cdaaac", "cd___________c"])
def test_only_the_word_that_was_not_said_so_has_a_low_confidence(said):
    spans, confidences, _ = clearly_heard(f"ab {said} ba", "ab cdc ba")
    assert spans[0] == (0, 2) and spans[2] == (len(said) + 4, len(said) + 6)
    assert confidences[1] < 0.5 and min(confidences[::2]) > 0.99


def test_a_piece_beside_a_word_counts_against_it_only_if_it_lengthens_the_word():
    assert min(clearly_heard("AbCdbAd", "AbAd", "_AbCd")[1]) > 0.99
    first, second = clearly_heard("AbdbAd", "AbAd", "_AbCd")[1]
    assert first < 0.5 and second > 0.99


def write_ark(path, symbols, **utterances):
    """A frame for each character: _ is a blank, and the others stand for `symbols`."""
    rows = {
        key: np.eye(1 + len(symbols))[[("_" + symbols).index(c) for c in text]]
        for key, text in utterances.items()
    }
    lines = (
        f"{key} [\n" + "\n".join(" ".join(map(str, row)) for row in each) + " ]\n"
        for key, each in rows.items()
    )
    Path(path).write_text("".join(lines))


def perfect_model(units="chars", text="ab ba", symbols=" ab", *settings):
    """Its output is its input, with a posterior of 0.9 if there are four."""
    write_ark("train.ark", symbols, u="_" * 30)
    Path("text").write_text(f"u {text}\n", "utf-8")
    nnlm("prepare", "kaldi", "train.ark", "--transcripts", "text", "--units", units, "-o", "train.h5")
    Path("ctc.yaml").write_text("model: {layers: [{type: ctc}]}\ndata: {train: train.h5, normalize: none}\n")
    model = api.build("ctc.yaml", settings, device="cpu", threads=1)
    weight, bias = np.log(27) * np.eye(1 + len(symbols)), np.zeros(1 + len(symbols))
    model.parameters = np.append(weight, bias)
    model.save("ctc.h5")
    return model


def align(text, *options, run=nnlm):
    Path("text").write_text(text, "utf-8")
    return run("align", "ctc.h5", "test.ark", "--references", "text", *ONE_CORE, *options)


def test_words_get_their_times():
    model = perfect_model()
    write_ark("test.ark", " ab", u="__aa_b__ _b_bb__", silent="___", v="a")
    assert align("v b\nsilent\nu ab bb\n").stdout.splitlines() == [
        "u 1 0.020 0.040 ab 0.900",
        "u 1 0.100 0.040 bb 0.900",
        "v 1 0.000 0.010 b 0.033",
    ]
    found = dict(model.align("test.ark", references="text", frame_shift=20))
    assert found["silent"] == [] and found["u"][1] == ("bb", *map(pytest.approx, (0.2, 0.08, 0.9)))


def test_the_log_names_the_utterances_that_match_badly():
    perfect_model()
    write_ark("test.ark", " ab", good="ab_", more="ab __" + "ba" * 15, other="bb_bb")
    lines = align("good ab\nmore ab\nother aa\n").stderr.splitlines()
    assert "'good'" not in str(lines)
    assert (
        "'more' matches" in lines[-3] and "0.30 s of speech were passed over, the most from 0.05" in lines[-3]
    )
    assert "'other' matches" in lines[-2] and "under 0.5 for 1 of 1 words" in lines[-2]
    assert "match badly: 2 of 3; speech passed over: 0.30 s" in lines[-1]


def test_times_are_those_of_the_input_when_it_is_subsampled():
    perfect_model("chars", "ab ba", " ab", "data.subsample=3")
    write_ark("test.ark", " ab", u="___aaabbb___")
    assert align("u ab\n").stdout == "u 1 0.030 0.060 ab 0.900\n"


def test_a_corpus_is_aligned_with_its_own_transcripts_and_symbols():
    perfect_model()
    write_ark("test.ark", " ab", u="_b_")
    expected = align("u b\n").stdout
    nnlm("prepare", "kaldi", "test.ark", "--transcripts", "text", "--units", "chars", "-o", "test.h5")
    assert nnlm("align", "ctc.h5", "test.h5", *ONE_CORE).stdout == expected == "u 1 0.010 0.010 b 0.900\n"
    nnlm("prepare", "kaldi", "test.ark", "-o", "bare.h5")
    assert "no transcripts" in refusal("align", "ctc.h5", "bare.h5", *ONE_CORE)


def test_characters_without_spaces_are_timed_one_by_one():
    perfect_model("unspaced-chars", "你们好", "们你好")
    write_ark("test.ark", "们你好", u="_你_好")
    assert align("u 你好\n").stdout == "u 1 0.010 0.010 你 0.900\nu 1 0.030 0.010 好 0.900\n"


def test_a_symbol_that_the_model_lacks_takes_what_is_heard():
    perfect_model()
    write_ark("test.ark", " ab", u="_a_ __b_")
    result = align("u a x\n")
    assert result.stdout.splitlines()[1] == "u 1 0.060 0.010 x 0.000" and "lacks 1 of" in result.stderr
    assert "letter case" in align("u A B\n", run=refusal)


def test_a_transcript_too_long_for_its_frames_is_named():
    perfect_model()
    write_ark("test.ark", " ab", short="aa", u="b")
    assert "'short' has 2 frames, and its transcript needs 3" in align(
        "short aa\nu b\n", "-o", "ctm", run=refusal
    )
    assert not Path("ctm").exists()
    assert align("short aa\nu b\n", "--skip-bad").stdout == "u 1 0.000 0.010 b 0.900\n"


def test_a_bad_match_is_refused_past_the_limit_and_a_good_one_is_not(monkeypatch):
    shrink(monkeypatch, 4)
    monkeypatch.setattr(search, "_MOST_LABELS", 10)
    perfect_model()
    write_ark("test.ark", " ab", u="a_b_ _" * 30)
    assert len(align("u" + " ab" * 30).stdout.splitlines()) == 30
    assert "'u' matches its transcript too badly for its length" in align("u " + "b" * 40, run=refusal)


def test_outputs_that_are_no_numbers_are_not_aligned():
    with pytest.raises(api.InputError, match="NaN"):
        free_path(np.array([[0, -9], [np.nan, np.nan]]), np.array([1]))


@pytest.mark.parametrize("command", [["align", "--references=text"], ["decode", "--ctm=ctm"]])
def test_a_frame_shift_that_is_no_number_is_refused(command):
    perfect_model()
    result = nnlm(*command, "ctc.h5", "train.ark", "--frame-shift=nan", *ONE_CORE, code=2)
    assert "--frame-shift is nan; give a finite number" in result.stderr


def align_scores(symbols, heard, text, *options, run=nnlm):
    """`heard` has a symbol for each frame of 0.1 s, or _ for the blank."""
    symbols = ["<blank>", *symbols.split()]
    Path("tokens").write_text("\n".join(symbols), "utf-8")
    path = [0 if each == "_" else symbols.index(each) for each in heard.split()]
    np.savez("scores.npz", u=20.0 * np.eye(len(symbols))[path])
    Path("text").write_text(text, "utf-8")
    return run("align", "--tokens=tokens", "scores.npz", "--references=text", "--frame-shift=100", *options)


def spans(result):
    """Each word, with its first frame, its frames, and its rounded confidence."""
    rows = map(str.split, result.stdout.splitlines())
    return [
        (word, round(10 * float(at)), round(10 * float(time)), round(float(p), 1))
        for _, _, at, time, word, p in rows
    ]


@pytest.mark.parametrize(
    ("symbols", "heard"),
    [
        ("| A B C '", "A B C | C A |"),
        ("▁ a b c ▁a ▁ab ▁abc ▁c ▁ca bc", "▁a _ bc _ ▁c a _"),  # not the longest pieces
        ("a ab abc c ca ##a ##b ##c ##bc", "ab _ ##c _ c ##a _"),
        ("a@@ ab@@ c@@ a c bc abc ca", "a@@ _ bc _ c@@ a _"),
        ("a b c ab a</w> c</w> ca</w>", "a b c</w> _ ca</w> ca</w> _"),
        ("abc ca cab", "abc abc abc _ ca ca _"),
    ],
)
def test_another_recognizers_scores_time_the_words_as_they_are_typed(symbols, heard):
    found = spans(align_scores(symbols, heard, "u \u2018Abc,\u2019 \u2014 CA!"))
    assert found == [("\u2018Abc,\u2019", 0, 3, 1), ("CA!", 4, 2, 1)]


def test_a_tag_gets_no_letters_and_any_space_separates_words():
    found = align_scores("| a b [noise]", "a | b | [noise] | a", "u [baa] a\u00a0b <ab>, [NOISE], {b} a")
    assert spans(found) == [("a", 0, 1, 1), ("b", 2, 1, 1), ("[NOISE]", 4, 1, 1), ("a", 6, 1, 1)]


def test_a_word_is_cut_as_it_was_heard_although_other_pieces_are_commoner():
    heard = "▁a bc" + " ▁ab ▁c c" * 5
    assert spans(align_scores("▁a ▁ab ▁c c bc", heard, "u abc" + " ab cc" * 5))[0] == ("abc", 0, 2, 1)


def test_a_hyphen_separates_and_what_the_recognizer_lacks_takes_what_is_heard():
    result = align_scores("| a b '", "a | b | b _ a | a ' b a", "u a-b 42 A\u2019bé")
    assert spans(result) == [("a-b", 0, 3, 1), ("42", 4, 3, 0), ("A\u2019bé", 8, 4, 1)]
    assert "lacks 3 of the transcripts' 8 symbols" in result.stderr
    assert "check their script" in align_scores("| a b", "a b", "u да", run=refusal)


@pytest.mark.parametrize(
    ("symbols", "heard"),
    [
        ("你 好 们 ok", "你 好 _ ok ok ok 们"),
        ("▁ 你 好 你好 们 ▁o k o", "你好 你好 _ o _ k 们"),
        ("▁ 你 好 o k <0xE4> <0xBB> <0xAC>", "你 好 _ o k k <0xE4> <0xBB> <0xAC>"),
    ],
)
def test_chinese_is_timed_by_character_in_any_symbols(symbols, heard):
    found = spans(align_scores(symbols, heard, "u 你好OK们。"))
    assert found == [("你", 0, 1, 1), ("好", 1, 1, 1), ("OK", 3, 3, 1), ("们", 6, len(heard.split()) - 6, 1)]


def test_scores_and_transcripts_must_have_the_same_keys():
    assert "'u' has no transcript" in align_scores("| a", "a", "v a", run=refusal)
    assert "'v' has a transcript, but no scores" in align_scores(
        "| a", "a", "u a\nv a", "-o", "ctm", run=refusal
    )
    assert spans(align_scores("| a", "a", "u a\nv a", "--skip-bad")) == [("a", 0, 1, 1)]
    assert spans(align_scores("| a", "a", "u")) == []
    assert "an earlier file" in align_scores("| a", "a", "u a", "--references=text", run=refusal)
