import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import soundfile
from language_rig import CPU, vocabulary
from pytest import approx
from runs import CONFIG, bits, chain_text, evaluate, refusal, train, train_arguments
from runs import nnlm as command
from series import LINEAR, integers, noise, write_corpus, write_series

import nnlm
from nnlm.api.predicting import open_for
from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")

ADAPT = ("init_from=run", "output=new")
STILL = ("training.optimizer.learning_rate=0", "training.max_steps=1")


@pytest.fixture
def source(trained):
    """The finished run's perplexity on new text: its own, backwards."""
    for seed, split in enumerate(("train", "valid")):
        Path(f"{split}.txt").write_text(chain_text(seed, 2500)[::-1], "utf-8")
    return evaluate("run", "valid.txt")["perplexity"]


def schema(run):
    return load_checkpoint(Path(run)).graph.schema


def leave_out_the_model():
    Path("config.yaml").write_text(CONFIG[CONFIG.index("data:") :])


def test_a_run_starts_where_its_source_was_and_adapts(source):
    before = bits("run")
    train(*ADAPT, *STILL, "output=still")
    assert evaluate("still")["perplexity"] == approx(source)
    assert bits("still") == before
    train(*ADAPT)
    assert evaluate("new")["perplexity"] < source / 3
    assert bits("run") == before


def test_nce_goes_on_as_softmax_and_back(source):
    train(*ADAPT, *STILL, "model.layers.2={type: softmax}")
    train("init_from=new", "output=back", *STILL)
    assert [evaluate(run)["perplexity"] for run in ("new", "back")] == approx([source] * 2)


def test_new_words_become_unk_and_the_model_need_not_be_retyped(source):
    leave_out_the_model()
    Path("train.txt").write_text("zebra a zebra\nb yak\n")
    assert "commonest: zebra (2), yak (1)" in train(*ADAPT, *STILL).stderr
    assert (vocabulary("new"), bits("new")) == (vocabulary(), bits("run"))
    assert nnlm.build("config.yaml", ADAPT, **CPU).evaluate()["perplexity"] == approx(source)


def test_the_units_are_the_sources():
    train("data.units=chars", max_steps=2)
    train(*ADAPT, *STILL)
    assert evaluate("new")["perplexity_per_word"] == approx(evaluate("run")["perplexity_per_word"])


def test_a_run_resumes_after_its_source_is_gone(source):
    leave_out_the_model()
    train(*ADAPT, "output=whole")
    train(*ADAPT, epochs=1)
    assert "init_from is another model" in refusal(*train_arguments(*ADAPT, "init_from=whole"))
    shutil.rmtree("run")
    train(*ADAPT)
    assert bits("new/last.h5") == bits("whole/last.h5")


def test_other_shapes_are_refused_unless_the_layer_is_renamed(source):
    message = refusal(*train_arguments(*ADAPT, "model.layers.1.order=5"))
    assert "'fsmn1.memory.filter' has shape (4, 8) there, and (6, 8) here" in message
    log = train(*ADAPT, *STILL, "model.layers.1.order=5", "model.layers.1.name=longer").stderr
    assert "start afresh: longer.linear.bias" in log
    assert bits("new")["output.weight"] == bits("run")["output.weight"]


def test_features_keep_their_normalization_and_splicing_under_new_labels():
    layers = "[{type: linear, size: 3}, {type: softmax}]"
    write_series(layers, targets=integers(0, 0, 3))
    train("data.splice={left: 1}", max_steps=2)
    streams = write_series(layers, features=noise(5, 2), targets=integers(1, 0, 2))
    inputs = {"features": streams["features"]}
    expected = np.vstack(nnlm.load("run", **CPU).predict(inputs))
    assert np.vstack(nnlm.build("config.yaml", ADAPT, **CPU).predict(inputs)) == approx(expected)
    assert "linear1.weight" in refusal(*train_arguments(*ADAPT, "data.splice={left: 2}"))

    write_series(layers, targets=integers(1, 0, 5))
    assert "rename the layer" in refusal(*train_arguments(*ADAPT))
    train(*ADAPT, *STILL, "model.layers.1.name=five")
    assert nnlm.load("new", **CPU).predict(inputs)[0].shape[1] == 5
    assert bits("new")["linear1.weight"] == bits("run")["linear1.weight"]


def classes(names, counts):
    labels = np.repeat(np.arange(len(names)), counts)
    vocabularies = {"targets": names}
    write_corpus("train.h5", None, vocabularies, features=noise(0, 2, [len(labels)]), targets=[labels])


def test_fewer_classes_have_their_own_priors_and_under_a_new_layer_their_own_symbols():
    write_series("[{type: linear, size: 3}, {type: softmax}]")
    classes(["a", "b", "c", "d"], [10, 11, 12, 13])
    train(max_steps=2)
    classes(["d", "b"], [30, 7])
    assert "keeps 2 symbols that the new data lacks" in train(*ADAPT, *STILL).stderr
    kept = schema("new")["targets"]
    assert (kept.vocabulary, list(kept.counts)) == (["a", "b", "c", "d"], [0, 7, 0, 30])
    assert bits("new") == bits("run")

    renamed = ("init_from=run", "model.layers.1.name=two")
    train(*renamed, "output=whole")
    train(*renamed, "output=two", epochs=1)
    train(*renamed, "output=two")
    own = schema("two")["targets"]
    assert (own.vocabulary, list(own.counts)) == (["d", "b"], [30, 7])
    assert bits("two/last.h5") == bits("whole/last.h5")


def test_another_target_column_has_its_own_name_and_units():
    write_series(LINEAR)
    rows = np.random.default_rng(0).normal([0, 0, 0, 1000], size=(40, 4))
    np.savetxt("plant.csv", rows, delimiter=",", header="valve,pump,level,heat", comments="")
    prepare = ("prepare", "table", "plant.csv", "-o", "train.h5")
    command(*prepare, "--features", "valve,pump", "--targets", "level")
    train(max_steps=2)
    command(*prepare, "--features", "pump,valve", "--targets", "heat")
    train(*ADAPT, *STILL)
    new = schema("new")
    assert (new["features"].columns, new["targets"].columns) == (["valve", "pump"], ["heat"])
    assert new["targets"].shift == approx(rows[:, 3].mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "symbols, rows",
    [
        ("bcdéf", [0, 1, 2, 3, 4]),
        ("bcdfé", [0, 1, 2, 4, 3]),
        ("FEDCB", [4, 3, 2, 1, 0]),
        ("fxbyzw", [4, -1, 0, -1]),
    ],
)
@pytest.mark.parametrize("output", ["softmax", "ctc"])
def test_symbols_take_their_weights_by_name(output, symbols, rows):
    def write(names):
        write_series(f"[{{type: {output}}}]")
        labels = [np.arange(len(x)) % len(names) for x in noise(0, 2)]
        write_corpus("train.h5", None, {"targets": list(names)}, features=noise(0, 2), targets=labels)

    write("bcdef")
    train(max_steps=2)
    write(symbols)
    train(*ADAPT, *STILL)
    train("output=fresh", *STILL)
    old, new, fresh = (
        load_checkpoint(Path(run)).parameters["output.weight"] for run in ("run", "new", "fresh")
    )
    blank = int(output == "ctc")
    assert (new[:blank] == old[:blank]).all()
    for place, row in enumerate(rows, blank):
        assert (new[place] == (fresh[place] if row < 0 else old[blank + row])).all()


def test_the_mode_and_the_direction_are_inherited_unless_set():
    train("data.reverse=true", mode="streamed", max_steps=2)
    train(*ADAPT, max_steps=1)
    train(*ADAPT, max_steps=2)
    train(*ADAPT, "output=set", "data.reverse=false", mode="unordered", max_steps=1)
    new, given = (load_checkpoint(Path(run)).config for run in ("new", "set"))
    assert (new.training.mode, new.data.reverse) == ("streamed", True)
    assert (given.training.mode, given.data.reverse) == ("unordered", False)


def test_a_model_hears_recordings_as_its_own_corpus_did():
    """A frontend without `round_samples` is one of format 2. Its model may have learned an empty band."""
    soundfile.write("a.wav", np.random.default_rng(0).normal(0, 0.1, 4000), 8000)
    Path("labels").write_text("a yes\n")
    Path("config.yaml").write_text("model: {layers: [{type: softmax}]}\ndata: {train: old.h5}\noutput: run\n")
    prepare = "prepare", "audio", "a.wav", "--sample-rate=16000", "--labels=labels"
    command(*prepare, "-o", "new.h5")
    command(*prepare, "-o", "old.h5", "--no-round-samples")
    with h5py.File("old.h5", "r+") as file:
        attributes = file["features"].attrs
        attributes["frontend"] = attributes["frontend"].replace(',"round_samples":false', "")
        del attributes["frontend.nnlm_crc32"]
    train(max_steps=1)
    train(*ADAPT, *STILL, "data.train=new.h5")
    heard = {}
    for run, name in ("run", "old.h5"), ("new", "new.h5"):
        with open_for(nnlm.load(run, **CPU), "a.wav") as corpus, h5py.File(name) as file:
            heard[run] = np.concatenate(list(corpus.streams["features"].blocks()))
            assert (heard[run] == file["features/data"][()]).all()
    assert (heard["run"][:, -1] < heard["new"][:, -1] - 2).all()
