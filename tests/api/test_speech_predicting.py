"""What goes into `predict` and `eval` for speech, and what comes out."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import kaldi_native_io
import numpy as np
import pytest
import soundfile
from pytest import approx
from runs import ONE_CORE, evaluate, nnlm, refusal, train
from series import integers, noise, write_corpus
from speech import (
    BLOCK,
    BLSTM,
    DFSMN,
    FRAMING,
    KEYS,
    LENGTHS,
    assert_same,
    predict,
    predict_text,
    simulate_dfsmn,
    write_config,
    write_utterances,
)

from nnlm import build, load
from nnlm.api import predicting
from nnlm.runtime import sweep

pytestmark = pytest.mark.usefixtures("project")

FRONTEND = "--mel-bins", 5, "--frame-shift", 20, "--window", "hamming", "--sample-rate", 4000
REFERENCES = {
    "labels": ("softmax", "a yes\nb no\nc yes\n", ()),
    "transcripts": ("ctc", "a yes no\nb\nc no\n", ()),
    "characters": ("ctc", "a on no\nb\nc no\n", ("--units", "chars")),
    "alignments": ("softmax", "".join(f"{key} {'0 2 1 ' * 8}\n" for key in "abc"), ("--classes", 4)),
}


def read_ark(path):
    with kaldi_native_io.SequentialFloatMatrixReader(f"ark:{path}") as reader:
        return {key: matrix.copy() for key, matrix in reader}


@pytest.mark.parametrize(
    "body", [DFSMN, f"{BLOCK}, {{type: gru, size: 3}}, {BLOCK}", BLSTM], ids=["dfsmn", "gru", "blstm"]
)
def test_chunked_prediction_equals_that_of_whole_utterances(body):
    features = write_utterances(integers(1, 0, 4, LENGTHS))
    write_config(body=body)
    fresh = build("config.yaml", FRAMING, device="cpu", threads=1)
    expected = [fresh.predict({"features": frames})[0] for frames in features]
    fresh.save("run")
    for lanes, frames in (1, 1), (1, 2), (1, 5), (1, 99), (2, 1), (3, 4), (16, 3):
        assert_same(predict("train.h5", "--batch-size", lanes, "--chunk-size", frames), expected)


def test_posteriors_and_log_likelihoods():
    targets = [np.choose(each, [0, 0, 0, 1, 1, 3]) for each in integers(1, 0, 6, LENGTHS)]
    features = write_utterances(targets, list("01234"))
    write_config()
    train(*FRAMING)
    expected, counts = simulate_dfsmn(features), np.bincount(np.concatenate(targets), minlength=5)
    assert_same(predict("train.h5", "--probabilities"), map(np.exp, expected))

    def ark(*options):
        nnlm("predict", "run", "train.h5", "-o", "out.ark", "--chunk-size", 3, *ONE_CORE, *options)
        found = read_ark("out.ark")
        assert list(found) == KEYS
        return found.values()

    def likelihoods(kept, scale=1):
        log_priors = np.log(np.maximum(counts, 1) / counts.sum())
        return [np.where(np.isin(range(5), kept), own - scale * log_priors, -1e10) for own in expected]

    assert_same(ark("--prior-scale", 0), expected)
    assert_same(ark("--prior-scale", 0.5, "--prior-floor", 0.25), likelihoods([0, 1], 0.5))
    assert_same(ark(), likelihoods([0, 1, 3]))
    piped = nnlm("predict", "run", "train.h5", "-o", "-", "--format", "ark", "--chunk-size", 3, *ONE_CORE)
    assert piped.stdout_bytes == Path("out.ark").read_bytes()


@pytest.mark.parametrize("output", ["softmax", "ctc"])
def test_an_empty_utterance_keeps_its_place_and_a_key_with_a_space_is_refused(output):
    features = write_utterances(np.arange(6)[:, None])
    write_config(output)
    train()
    write_corpus("test.h5", ["none", "some"], features=[np.empty((0, 3)), features[1]])
    assert list(predict_text("test.h5").items()) == [("none", []), ("some", predict_text("train.h5")["utt1"])]
    nnlm("predict", "run", "test.h5", "-o", "out.ark", *ONE_CORE)
    assert [len(matrix) for matrix in read_ark("out.ark").values()] == [0, 5]
    if output == "ctc":  # which has no priors
        assert_same([read_ark("out.ark")["some"]], predict("test.h5")[1:])
    write_corpus("test.h5", ["two words"], features=features[:1])
    assert "'two words'" in refusal("predict", "run", "test.h5", "-o", "out.ark", *ONE_CORE)


def train_on_recordings(kind):
    """Also writes the same utterances as a wav.scp and as Kaldi features."""
    output, references, options = REFERENCES[kind]
    Path("sounds").mkdir()
    for key, samples in zip("abc", noise(0, 1, [4000] * 3), strict=True):
        soundfile.write(f"sounds/{key}.wav", samples / 8, 8000)
    Path("wav.scp").write_text("".join(f"{key} sounds/{key}.wav\n" for key in "abc"))
    Path("references").write_text(references)
    option = "--transcripts" if output == "ctc" else f"--{kind}"
    nnlm("prepare", "audio", "sounds", option, "references", *options, *FRONTEND, "-o", "train.h5")
    with h5py.File("train.h5") as file, kaldi_native_io.FloatMatrixWriter("ark,scp:f.ark,f.scp") as writer:
        for key, matrix in zip("abc", np.split(file["features/data"][()], 3), strict=True):
            writer.write(key, matrix)
    write_config(output)
    train(*FRAMING)


def test_predict_makes_features_as_the_checkpoint_says():
    train_on_recordings("labels")
    expected, labels = predict("train.h5"), predict_text("train.h5")
    for data in "sounds", "wav.scp", "f.ark", "f.scp":
        assert_same(predict(data), expected)
        assert predict_text(data) == labels
    assert_same(predict("sounds/b.wav"), expected[1:2])
    piped = nnlm(
        "predict", "run", "ark:-", "-o", "-", "--format", "text", *ONE_CORE, stdin=Path("f.ark").read_bytes()
    )
    assert piped.stdout.split() == [word for key in "abc" for word in (key, *labels[key])]

    Path("piped.scp").write_text("b cat sounds/b.wav |\n")
    assert "--allow-pipes" in refusal("predict", "run", "piped.scp", "-o", "out.h5", *ONE_CORE)
    assert_same(predict("piped.scp", "--allow-pipes"), expected[1:2])


@pytest.mark.parametrize("threads", [1, 3])
def test_features_are_made_on_as_many_threads_as_the_model_has(threads, monkeypatch):
    train_on_recordings("labels")
    sizes = []

    def pool(size):
        sizes.append(size)
        return ThreadPoolExecutor(size)

    monkeypatch.setattr("nnlm.data.speech.extraction.ThreadPoolExecutor", pool)
    load("run", device="cpu", threads=threads).predict("sounds")
    assert max(sizes, default=1) == threads


@pytest.mark.parametrize("kind", REFERENCES)
def test_eval_reads_references_as_the_model_was_trained(kind):
    train_on_recordings(kind)
    expected = evaluate("run", "train.h5")
    for data in "sounds", "wav.scp", "f.ark":
        assert evaluate("run", data, "--references", "references") == expected | {"data": data}
    assert "give them with --references" in refusal("eval", "run", "sounds", *ONE_CORE)
    assert "only with recordings" in refusal(
        "eval", "run", "train.h5", "--references", "references", *ONE_CORE
    )


def test_features_made_otherwise_are_refused():
    train_on_recordings("labels")
    nnlm(
        "prepare",
        "audio",
        "sounds",
        "--labels",
        "references",
        *FRONTEND,
        "--window",
        "povey",
        "-o",
        "other.h5",
    )
    for command in ("predict", "-o", "out.ark"), ("eval",):
        message = refusal(*command, "run", "other.h5", *ONE_CORE)
        assert "made with window povey, and the model's features with hamming" in message
    nnlm("prepare", "kaldi", "f.ark", "--labels", "references", "-o", "train.h5")
    train("output=kaldi")
    assert "not made by `nnlm prepare audio`" in refusal(
        "predict", "kaldi", "sounds", "-o", "out.ark", *ONE_CORE
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "out"),
    [(DFSMN, "out.ark"), (DFSMN, "out.txt"), ("{type: fofe}", "out.h5")],
    ids=["ark", "text", "lanes"],
)
def test_memory_does_not_grow_with_the_length_of_a_recording(body, out, monkeypatch):
    monkeypatch.setattr("nnlm.data.corpus.reader.BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(sweep, "_SLAB_BYTES", 1 << 16)
    monkeypatch.setattr(predicting, "_HELD_VALUES", 1 << 14)
    write_utterances(integers(1, 0, 8, LENGTHS))
    write_config(body=body)
    build("config.yaml", device="cpu", threads=1).save("run")

    def peak(frames):
        write_corpus("long.h5", features=noise(0, 3, [frames] * 2))
        tracemalloc.start()
        try:
            nnlm("predict", "run", "long.h5", "-o", out, *ONE_CORE)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # imports and compiles
    assert peak(30_000) < peak(3000) + 100_000


@pytest.mark.parametrize("kind", ["labels", "characters"])
def test_several_inputs_and_a_manifests_own_references(kind):
    train_on_recordings(kind)
    rows = [
        f"sounds/{key}.wav\t{' '.join(words)}"
        for key, *words in map(str.split, REFERENCES[kind][1].splitlines())
    ]
    Path("one.tsv").write_text("\n".join(["path\tsentence", *rows[:2]]))
    Path("two.tsv").write_text("\n".join(["path\tsentence", *rows[2:]]))
    assert evaluate("run", "one.tsv", "two.tsv") == evaluate("run", "train.h5") | {"data": "one.tsv, two.tsv"}
    assert_same(predict("one.tsv", "sounds/c.wav"), predict("train.h5"))
    assert_same(load("run", device="cpu", threads=1).predict(["one.tsv", "two.tsv"]), predict("train.h5"))
    assert "separate commands" in refusal("predict", "run", "one.tsv", "f.ark", "-o", "out.ark", *ONE_CORE)
    assert "give it alone" in refusal("predict", "run", "one.tsv", "train.h5", "-o", "out.ark", *ONE_CORE)
    assert "only with recordings" in refusal(
        "predict", "run", "f.ark", "--channel=0", "-o", "x.ark", *ONE_CORE
    )


def test_eval_takes_labels_from_folders_and_may_skip_a_short_file():
    train_on_recordings("labels")
    for key, label in map(str.split, REFERENCES["labels"][1].splitlines()):
        Path("sounds", label).mkdir(exist_ok=True)
        Path(f"sounds/{key}.wav").rename(f"sounds/{label}/{key}.wav")
    soundfile.write("sounds/no/short.wav", np.zeros(80), 8000)
    assert "--skip-bad" in refusal("eval", "run", "sounds", "--folder-labels", *ONE_CORE)
    found = evaluate("run", "sounds", "--folder-labels", "--skip-bad")
    assert found == approx(evaluate("run", "train.h5") | {"data": "sounds"})
