"""Forced alignment: against brute force, and on a model that hears exactly what its features say."""

import itertools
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
from nnlm.search.ctc.forced_path import forced_path, frames_needed

pytestmark = pytest.mark.usefixtures("project")


def spelled(path, blank):
    return [symbol for symbol, _ in itertools.groupby(path) if symbol != blank]


def shrink(monkeypatch, block):
    """So that short utterances are pruned, and traced in parts of parts."""
    for name, value in ("_BLOCK", block), ("_NARROW", 1), ("_PARTS", 3):
        monkeypatch.setattr(search, name, value)


@pytest.mark.parametrize("block", [1, 2, 256])
def test_the_path_is_the_best_that_spells_the_labels(block, monkeypatch):
    shrink(monkeypatch, block)
    rng = np.random.default_rng(block)
    for _ in range(60):
        blank = int(rng.integers(3))
        labels = rng.choice([each for each in range(3) if each != blank], rng.integers(4))
        frames = frames_needed(labels) + int(rng.integers(3))
        log_probs = log_softmax(3 * rng.normal(size=(frames + 1, 3)), axis=1)[:frames]
        paths = [p for p in itertools.product(range(3), repeat=frames) if spelled(p, blank) == list(labels)]
        best = max(paths, key=lambda path, log_probs=log_probs: log_probs[range(len(path)), path].sum())
        found = forced_path(log_probs, labels, blank)
        assert tuple(np.append(labels, blank)[found]) == best


def test_a_label_that_is_never_heard_is_still_placed():
    log_probs = np.array([[0, -np.inf, -9]] * 3, np.float32)
    assert sorted(forced_path(log_probs, np.array([1, 2]))) == [-1, 0, 1]
    log_probs = np.array([[0, -np.inf, -9], [0, -np.inf, -9], [-9, -np.inf, 0], [0, -np.inf, -9]])
    assert forced_path(log_probs, np.array([1, 2]))[2:].tolist() == [1, -1]  # and the others keep their place


def by_whole_table(log_probs, labels):
    """Viterbi without pruning. Of equal ways into a state, it takes the one that moves least."""
    columns = np.insert(labels, np.arange(len(labels) + 1), 0)
    may_skip = np.append([False, False], columns[2:] != columns[:-2])[: len(columns)]
    scores, moves = np.where(np.arange(len(columns)), -np.inf, 0), []
    for frame in log_probs:
        padded = np.append([-np.inf, -np.inf], scores)
        ways = np.array([scores, padded[1:-1], np.where(may_skip, padded[:-2], -np.inf)])
        moves.append(ways.argmax(axis=0))
        scores = ways.max(axis=0) + frame[columns]
    states = [len(columns) - 1 - scores[::-1][:2].argmax()]
    for move in moves[:0:-1]:
        states.append(states[-1] - move[states[-1]])
    return [state // 2 if state % 2 else -1 for state in reversed(states)]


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
def test_pruning_never_changes_the_path(mismatch, monkeypatch):
    shrink(monkeypatch, 7)
    rng = np.random.default_rng(0)
    for _ in range(3):
        log_probs, said = recording(rng, 300)
        labels = MISMATCHES[mismatch](said)
        for scores in log_probs, log_probs.round(), log_probs[: frames_needed(labels) + 2]:  # ties; no room
            assert forced_path(scores, labels).tolist() == by_whole_table(scores, labels)


def test_a_long_utterance_takes_work_and_memory_in_proportion(monkeypatch):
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
        costs.append((peak_bytes(partial(forced_path, log_probs, said)), sum(cells)))
    assert (np.divide(*costs[::-1]) < 5.5).all()  # the whole table grows 16 times


def test_a_long_word_is_not_spelled_again_at_each_letter():
    letters, counts = ["a", "b"] * 200, []

    def spell(symbols):
        counts.append(len(symbols))
        return ["".join(symbols)]

    (word,) = search.timed_words(np.zeros((400, 3)), np.array([1, 2] * 200), letters, spell, 1)
    assert word.word == "ab" * 200 and sum(counts) < 10 * len(letters)


def test_pieces_and_bytes_make_words():
    words = ["the", "theme", "hem", "met"]
    trained = UnitSettings(type="sentencepiece", size=10).learn(words, [9] * 4)
    symbols = trained.encode(words)
    assert len(symbols) > len(words)
    heard = np.log(np.eye(len(symbols) + 1)[1:] + 1e-9)
    found = search.timed_words(heard, 1 + np.arange(len(symbols)), symbols, trained.words, 1)
    assert [each.word for each in found] == words
    assert [each.start + each.duration for each in found] == list(
        np.cumsum([len(trained.split(w)) for w in words])
    )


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
    assert result.stdout.splitlines()[1] == "u 1 0.060 0.010 x 0.900" and "lacks 1 of" in result.stderr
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
        forced_path(np.array([[0, -9], [np.nan, np.nan]]), np.array([1]))


@pytest.mark.parametrize("command", [["align", "--references=text"], ["decode", "--ctm=ctm"]])
def test_a_frame_shift_that_is_no_number_is_refused(command):
    perfect_model()
    result = nnlm(*command, "ctc.h5", "train.ark", "--frame-shift=nan", *ONE_CORE, code=2)
    assert "--frame-shift is nan; give a finite number" in result.stderr
