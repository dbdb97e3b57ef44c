"""Further models and context mean the same in all three searches: each equals brute force."""

import itertools
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from language_rig import CPU, Opened, arpa
from lattice_rig import kaldi_binary, random_lattices, read_kaldi_text, routes, write_words
from runs import ONE_CORE, refusal, report, train
from test_beam_search import WIDE, WORDS, acoustic_costs, random_scores

import nnlm

pytestmark = pytest.mark.usefixtures("project")

RECORDINGS = [["x-9", "x-10", "x-11", "x-12"], ["y-0", "y-1"], ["z-0"]]
SHUFFLED = ["x-11", "y-1", "x-9", "z-0", "x-12", "y-0", "x-10"]
WEIGHTS = {"lm_weight": 0.8, "word_penalty": -3.0, "oov_penalty": 0.5, "also_weight": [0.3]}


@pytest.fixture
def models():
    """A streamed model of words, whose random weights make its history matter, and one of characters."""
    train(mode="streamed", max_steps=1)
    train("output=chars", "data.units=chars", max_steps=3)
    streamed, chars = nnlm.load("run", **CPU), nnlm.load("chars", **CPU)
    streamed.parameters = np.random.default_rng(0).normal(0, 1.0, len(streamed.parameters))
    streamed.save("run/best.h5")
    return streamed, chars


def brute_force(models, candidates, context, search="lists"):
    """Each utterance's best text and its cost. `candidates` has each one's texts, with their own costs."""
    (streamed, chars), opened = models, Opened.network(search)
    lines = Path("train.txt").read_text("utf-8").splitlines()
    counts = Counter(word for line in lines if line for word in [*line.split(), "</s>"])

    def cost(said, words):
        history = ["</s>", *(word for each in said for word in [*each, "</s>"])]
        symbols = [word if word in counts else "<unk>" for word in [*history, *words, "</s>"]]
        ids = list(map(streamed.vocabulary.index, symbols))
        log_probs = streamed.step(symbols[:-1])[0][np.arange(len(ids) - 1), ids[1:]]
        (spelled,) = chars.score_tokens([" ".join(words)])
        total = (
            -0.8 * opened(words, log_probs[len(history) - 1 :]).sum() - 0.3 * spelled.total - 3 * len(words)
        )
        for before, word in itertools.pairwise([None, *words]):
            hits = any(word in each for each in said)
            hits += any((before, word) in itertools.pairwise(each) for each in said)
            total -= 2 * math.log(1 + hits * counts.total() / 1000 / (counts[word] + 0.5))
        return total + 0.5 * spelled.oov.sum()  # it lacks a letter or more of each word that the other lacks

    best = {}
    for recording in RECORDINGS:
        said = []
        for key in recording:
            totals = {text: own + cost(said, text.split()) for text, own in candidates[key].items()}
            best[key] = min(totals.items(), key=lambda pair: pair[1])
            said += [best[key][0].split()] if context else []
    return best


def options(context):
    return WEIGHTS | {"also": ["chars"]} | ({"context": True, "cache_weight": 2} if context else {})


def texts(best):
    return {key: text for key, (text, _) in best.items()}


def test_lattices_and_their_lists(models):
    lattices = dict(zip(SHUFFLED, random_lattices(7, 5).values(), strict=True))
    write_words()
    Path("lat.ark").write_bytes(kaldi_binary(lattices))
    candidates = {key: {} for key in lattices}
    for key, arcs in lattices.items():
        for route in sorted(routes(arcs), key=lambda route: -0.5 * route.acoustic - 0.4 * route.graph):
            candidates[key][" ".join(route.words)] = 0.5 * route.acoustic + 0.4 * route.graph
    rows = [(f"{key}-{k}", *each) for key in candidates for k, each in enumerate(candidates[key].items())]
    Path("lists").mkdir()
    Path("lists/text").write_text("".join(f"{key} {text}\n" for key, text, _ in rows), "utf-8")
    Path("lists/ac_cost").write_text("".join(f"{key} {cost + 99}\n" for key, _, cost in rows))

    own = {"words": "words.txt", "acoustic_scale": 0.5, "lm_cost_weight": 0.4, "write_lattices": "ark,t:new"}
    expected = [brute_force(models, candidates, context) for context in (False, True)]
    assert texts(expected[0]) != texts(expected[1])
    for context, best in enumerate(expected):
        found = models[0].rescore("lat.ark", **own, **options(context))
        assert found.best == texts(best) == models[0].rescore("lists", **options(context)).best
        assert found.recordings == (3 if context else None)
        written = read_kaldi_text(Path("new").read_text())
        assert list(written) == SHUFFLED
        for key, arcs in written.items():
            assert min(0.5 * each.acoustic + each.graph for each in routes(arcs)) == pytest.approx(
                best[key][1], abs=1e-3
            )
            assert {each.alignment for each in routes(arcs)} == {e.alignment for e in routes(lattices[key])}


def test_the_beam_search(models):
    rng = np.random.default_rng(1)
    scores = {key: random_scores(rng, 3, WORDS, 1) for key in SHUFFLED}
    np.savez("scores.npz", **scores)
    Path("tokens.txt").write_text("\n".join(WORDS))
    candidates = {key: acoustic_costs(each, WORDS) for key, each in scores.items()}
    expected = [brute_force(models, candidates, context, "beam") for context in (False, True)]
    assert texts(expected[0]) != texts(expected[1])
    for context, best in enumerate(expected):
        given = {"lm": models[0], **options(context), **WIDE, **CPU}
        assert nnlm.decode("scores.npz", tokens="tokens.txt", output="best", **given).best == texts(best)
        assert [line.split()[0] for line in Path("best").read_text().splitlines()] == SHUFFLED
        found = nnlm.Decoder("tokens.txt", **given).decode_many(scores[key] for key in RECORDINGS[0])
        assert [each.cost for (each,) in found] == pytest.approx(
            [best[key][1] for key in RECORDINGS[0]], abs=1e-3
        )


def test_an_ngram_alone_has_a_cache_and_segments_give_the_order():
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path("tokens.txt").write_text("<blank>\nyak\ngnu\na\n")
    np.savez(
        "scores.npz", doubtful=np.log([[0.01, 0.6, 0.39, 1e-9]]), clear=np.log([[0.001, 0.001, 0.998, 1e-9]])
    )
    command = "decode", "--tokens=tokens.txt", "scores.npz", "--ngram=lm.arpa", "--context", *ONE_CORE
    for start, word in (0, "gnu"), (9, "yak"):
        Path("segments").write_text(f"clear talk {start} {start + 1}\ndoubtful talk 5 6\n")
        assert report(*command, "--segments=segments")["best"]["doubtful"] == word
    assert "--context needs --lm or --ngram" in refusal(*command[:3], "--context")


@pytest.mark.parametrize("kind", ["lattices", "scores"])
def test_tuned_weights_repeat_the_tuning_sets_figures(models, kind):
    rng = np.random.default_rng(2)
    Path("ref").write_text("".join(f"{key} {' '.join(rng.choice(['a', 'b'], 3))}\n" for key in SHUFFLED))
    if kind == "lattices":
        write_words()
        Path("set").write_bytes(
            kaldi_binary(dict(zip(SHUFFLED, random_lattices(7, 4).values(), strict=True)))
        )
        name, search, given = "set", models[0].rescore, {"words": "words.txt"}
    else:
        np.savez("set.npz", **{key: random_scores(rng, 5, WORDS) for key in SHUFFLED})
        Path("tokens.txt").write_text("\n".join(WORDS))
        name, search, given = "set.npz", nnlm.decode, {"tokens": "tokens.txt", "lm": models[0], **CPU}
    given |= {"also": [models[1]], "context": True, "ref": "ref"}
    tuned = search(name, tune=name, tune_ref="ref", **given)
    again = search(name, **given, **tuned.weights)
    assert tuned.weights != search(name, **given).weights
    assert (again.best, again.errors_after) == (tuned.best, tuned.tune.errors_after)


def test_a_decoder_holds_weights_and_counts_characters_while_it_tunes():
    Path("lm.arpa").write_text(arpa(), "utf-8")
    decoder = nnlm.Decoder(list(WORDS), ngram="lm.arpa", word_penalty=0.25)
    scores = dict.fromkeys(map(str, range(30)), np.log([[1e-9, 0.45, 1e-9, 0.55, 1e-9]]))
    references = dict.fromkeys(scores, "zebras")  # as words, both are wrong
    assert decoder.decode(scores["0"]).text == "a"
    assert decoder.tune(scores, references, hold=["word_penalty"], error_unit="char")["word_penalty"] == 0.25
    assert decoder.decode(scores["0"]).text == "zebra"


def test_a_further_model_may_lack_most_words_and_at_weight_0_changes_nothing(trained):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    Path("tokens.txt").write_text("\n".join(["<blank>", "|", *"zebra"]))
    clear = np.eye(7)[[2, 3, 4, 5, 6, 1] * 30]
    np.savez("scores.npz", u=6 * clear + np.random.default_rng(0).normal(size=clear.shape))
    given = {"tokens": "tokens.txt", "ngram": "lm.arpa", "beam": 3, **CPU}
    found = nnlm.decode("scores.npz", **given, lm_weight=0.3, also=["run"], also_weight=[0]).best
    assert found == nnlm.decode("scores.npz", **given).best and found["u"].count("zebra") > 25


def test_an_open_ngram_is_joined_to_the_vocabulary_once(trained, monkeypatch):
    Path("lm.arpa").write_text(arpa(), "utf-8")
    model, ngram = nnlm.load("run", **CPU), nnlm.Ngram("lm.arpa")
    mixed, alone = model.score(["a b"], ngram=ngram), model.score(["a b"])
    assert model.score(["a b"], ngram=ngram, ngram_weight=0.1) != mixed != alone
    monkeypatch.delattr("nnlm.api.scoring.JointVocabulary")
    assert (model.score(["a b"], ngram=ngram), model.score(["a b"])) == (mixed, alone)
    with pytest.raises(nnlm.InputError, match=r"`also` is .*; give a path or an nnlm\.Model"):
        model.rescore("lists", also=[ngram])


def test_a_file_takes_the_segments_beside_it_if_they_are_its_own(trained):
    write_words()
    Path("lat.ark").write_bytes(kaldi_binary(random_lattices(3, 3)))
    command = "rescore", "run", "lat.ark", "--words=words.txt", "--context", *ONE_CORE
    for keys, recordings in (["u000", "u001", "u002"], 1), (["u000", "other"], 3):
        Path("segments").write_text("".join(f"{key} talk {at} 9\n" for at, key in enumerate(keys)))
        assert report(*command)["recordings"] == recordings
