"""A model that cleans does with raw text all that its twin, which does not, does with the clean text."""

import json
import shutil
from contextlib import chdir
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from language_rig import CPU, arpa, generate, scores
from runs import ONE_CORE, bits, evaluate, refusal, report, train, train_arguments, write_project
from runs import nnlm as command

import nnlm
from nnlm.api.scoring import language_model
from nnlm.errors import InputError
from nnlm.lm.base import Tree

CLEANING = "data.text={case: lower, punctuation: remove, sentences: split}"
RAW, CLEAN = ["A, b-c!", "...", "-- É (zebra) a.", "B. C"], ["a b c", "", "é zebra a", "b c"]
CHARS = "data.units=chars"


def as_raw(text):
    """One paragraph of sentences with capitals and marks."""
    lines = filter(None, text.splitlines())
    return " ".join(line.capitalize().replace(" b ", ", b--") + "!" for line in lines)


@pytest.fixture(scope="module")
def _twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    write_project(folder)
    with chdir(folder):
        for split in "train", "valid", "test":
            Path(f"{split}.md").write_text(as_raw(Path(f"{split}.txt").read_text("utf-8")), "utf-8")
        Path("lm.arpa").write_text(arpa(), "utf-8")
        raw = [CLEANING, *(f"data.{split}={split}.md" for split in ("train", "valid", "test"))]
        train(mode="streamed")
        train(*raw, "output=raw", mode="streamed")
        train(*raw, CHARS, "output=raw-chars", epochs=1)
    return folder


@pytest.fixture(autouse=True)
def twins(_twins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(_twins, tmp_path / "twins"))


def test_training_gives_the_same_bits():
    assert bits("raw") == bits("run")
    assert report("info", "raw")["text"] == {"case": "lower", "punctuation": "remove", "sentences": "split"}
    assert report("info", "run")["text"] is None


def test_an_ngram_shows_the_cleaning_that_it_has_taken_over():
    command("ngram", "train.md", "--like=raw", "--order=2", "-o", "like.arpa")
    assert report("info", "like.arpa")["text"] == report("info", "raw")["text"]
    assert report("info", "lm.arpa")["text"] is None


@pytest.mark.parametrize("options", [[], ["--ngram=lm.arpa"], ["--dynamic"]])
def test_evaluation(options):
    raw, clean = evaluate("raw", "test.md", *options), evaluate("run", "test.txt", *options)
    assert raw | {"data": ""} == clean | {"data": ""}


@pytest.mark.parametrize("options", [[], ["--ngram=lm.arpa"], ["--per-word"]])
def test_each_line_has_one_score(options):
    found = scores("\n".join(RAW), *options, run="raw")
    assert len(found) == len(RAW)
    np.testing.assert_array_equal(found, scores("\n".join(CLEAN), *options))


def test_prompts_steps_and_predictions():
    assert generate("--prompt=A, b-c", "--seed=1", run="raw") == generate("--prompt=a b c", "--seed=1")
    raw, clean = nnlm.load("raw", **CPU), nnlm.load("run", **CPU)
    np.testing.assert_array_equal(raw.step(["</s>", "A,", "--", "b-c"])[0], clean.step(["</s>", *"abc"])[0])
    np.testing.assert_array_equal(raw.step_many(["A,"], [None])[0], clean.step_many(["a"], [None])[0])
    assert raw.step(["--"])[0].shape == (0, clean.step(["a"])[0].shape[1])
    with pytest.raises(InputError, match="not one symbol"):
        raw.step_many(["--", "b-c"], [None, None])
    np.testing.assert_array_equal(
        *(np.vstack(each) for each in (raw.predict("test.md"), clean.predict("test.txt")))
    )


@pytest.mark.parametrize("run", ["raw", "raw-chars"])
def test_words_one_at_a_time_add_up_to_the_sentence(run):
    model, random = language_model(nnlm.load(run, **CPU)), np.random.default_rng(0)
    for _ in range(20):
        words = random.choice(["A", "b-C,", "--", "...", "Zebra", "é"], random.integers(1, 5)).tolist()
        whole = model.score_sentences([model.start()], [words])
        state, total, oovs = model.start(), 0.0, 0
        for at, word in enumerate([*words, "</s>"]):
            log_probs, lacking, (state,) = model.score_words(Tree([state], [0], [word]), [at == 0], [1])
            total, oovs = total + log_probs[0], oovs + lacking[0]
        chain = model.score_words(Tree([model.start()], range(len(words) + 1), [*words, "</s>"]), [True])
        assert [total, chain[0].sum()] == pytest.approx([whole.log_probs.sum()] * 2, rel=1e-5)
        assert oovs == chain[1].sum() == whole.oov.sum()


def test_rescoring_keeps_the_spelling_of_the_lists():
    def best(run, spell, *options):
        random, keys = np.random.default_rng(0), [f"talk-{at // 5:02}-{at % 5 + 1}" for at in range(60)]
        texts = (spell(" ".join(random.choice(list("abcdé"), 4))) for _ in keys)
        Path("lists").mkdir(exist_ok=True)
        Path("lists/text").write_text("".join(map("{} {}\n".format, keys, texts)), "utf-8")
        Path("lists/ac_cost").write_text("".join(f"{key} 0.{key[-1]}\n" for key in keys))
        found = command("rescore", run, "lists", "-o", "-", *options, *ONE_CORE).stdout.splitlines()
        return [line.partition(" ")[2] for line in found]

    def shout(text):
        return text.upper().replace(" ", ", ")

    for options in [], ["--context"], ["--also=raw-chars"], ["--ngram=lm.arpa"]:
        assert best("raw", shout, *options) == list(map(shout, best("run", str, *options)))


@pytest.mark.parametrize("run", ["raw", "raw-chars"])
def test_a_lattice_gives_the_path_that_scores_best_as_a_line_and_keeps_its_spelling(run):
    model, random = nnlm.load(run, **CPU), np.random.default_rng(0)
    words = ["A", "b-C,", "--", "D.", "É", "c"]
    Path("words.txt").write_text(
        "".join(f"{word} {at}\n" for at, word in enumerate(["<eps>", *words])), "utf-8"
    )
    lattices, expected = "", {}
    for key in "uvwxyz":
        choices = [random.choice(len(words), 2, replace=False).tolist() for _ in range(3)]
        arcs = (f"{at} {at + 1} {word + 1} 0,0,1\n" for at, each in enumerate(choices) for word in each)
        lattices += f"{key} \n{''.join(arcs)}3\n\n"
        paths = [" ".join(words[word] for word in path) for path in product(*choices)]
        expected[key] = dict(zip(paths, model.score(paths), strict=True))
    Path("lat.ark").write_text(lattices)
    found = model.rescore("lat.ark", words="words.txt", acoustic_scale=1, lm_weight=1, word_penalty=0).best
    for key, paths in expected.items():
        assert paths[found[key]] == pytest.approx(max(paths.values()))


@pytest.mark.parametrize("options", [{}, {"also": ["raw-chars"]}, {"context": True}])
def test_decoding_keeps_the_spelling_of_the_recognizer(options):
    logits = 2 * np.random.default_rng(0).normal(size=(4, 14, 7)) + [1, 2, 0, 0, 0, 0, 0]
    np.savez("scores.npz", **{f"talk-{at}": each for at, each in enumerate(logits)})

    def best(run, letters):
        Path("tokens.txt").write_text("\n".join(["<blank>", "|", *letters]), "utf-8")
        return nnlm.decode("scores.npz", tokens="tokens.txt", lm=run, **options, **CPU).best

    assert best("raw", "ABCDÉ") == {key: text.upper() for key, text in best("run", "abcdé").items()}


def test_fine_tuning_inherits_the_cleaning_or_brings_its_own():
    raw = [f"data.{split}={split}.md" for split in ("train", "valid", "test")]
    train("init_from=run", "output=twin", epochs=1)
    train("init_from=raw", *raw, "output=inherited", epochs=1)
    train("init_from=run", *raw, CLEANING, "output=own", epochs=1)
    assert bits("inherited") == bits("own") == bits("twin")
    assert (
        report("info", "inherited")["text"] == report("info", "own")["text"] == report("info", "raw")["text"]
    )


def test_several_texts_are_cleaned_alike():
    train("data.train=[train.txt, test.txt]", "output=twin", epochs=1)
    train("data.train=[train.md, test.md]", CLEANING, "output=both", epochs=1)
    assert bits("both") == bits("twin")


@pytest.mark.parametrize(("run", "units"), [("raw", "words"), ("raw-chars", "chars")])
def test_a_corpus_of_clean_text_is_taken_and_one_of_raw_text_is_not(run, units):
    def prepared(text, *options):
        command("prepare", "text", text, f"--units={units}", *options, "-o", "corpus.h5")
        return "corpus.h5"

    assert evaluate(run, prepared("test.txt")) | {"data": "test.md"} == evaluate(run, "test.md")
    Path("known").write_text("\n".join(nnlm.load(run, **CPU).vocabulary), "utf-8")
    for options in [], ["--vocab=known"]:  # which leaves no unclean word to be seen
        assert "was not cleaned as the model's text is" in refusal("eval", run, prepared("test.md", *options))


def test_a_corpus_of_paragraphs_is_refused_by_a_model_that_splits_them():
    model = nnlm.build("config.yaml", ["data.text.sentences=split"], **CPU)
    nnlm.prepare_text(lines=["a b", "a b! A c"], output="corpus.h5")
    with pytest.raises(InputError, match="was not cleaned"):
        model.evaluate("corpus.h5")


def test_a_run_keeps_its_cleaning_and_cannot_clean_a_corpus():
    command("prepare", "text", "test.txt", "-o", "clean.h5")
    assert "data.text applies to text" in refusal(
        *train_arguments("data.train=clean.h5", CLEANING, "output=x")
    )
    assert "data.text.case was" in refusal(*train_arguments("data.text.case=lower", mode="streamed"))


def test_exports_state_the_cleaning():
    command("export", "raw", "raw.safetensors")
    np.testing.assert_array_equal(scores("\n".join(RAW), run="raw.safetensors"), scores("\n".join(CLEAN)))
    command("export", "raw", "raw.onnx")
    metadata = {each.key: each.value for each in onnx.load("raw.onnx").metadata_props}
    assert json.loads(metadata["text"]).items() >= report("info", "raw")["text"].items()


def test_sherpa_gets_no_model_that_would_suppress_the_recognizers_symbols():
    for run, more in ("plain", []), ("marks", [","]):
        Path("tokens.txt").write_text("\n".join(["<blk>", "<space>", *"ABCDÉ", *more]), "utf-8")
        train(CLEANING, CHARS, "data.vocabulary.file=tokens.txt", f"output={run}", epochs=1)
    assert nnlm.load("plain", **CPU).graph.schema["tokens"].vocabulary[2:7] == list("abcdé")
    command("export", "plain", "--sherpa", "a.onnx")
    assert "would suppress" in refusal("export", "marks", "--sherpa", "b.onnx")
