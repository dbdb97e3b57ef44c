"""The files in which a model is handed on: what they hold, what they are called, and that nnlm reads them."""

import base64
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from runs import ONE_CORE, evaluate, nnlm, refusal, train, train_arguments
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from test_export_command import saved, speech_model

from nnlm import InputError, build, load
from nnlm.config.run import Config
from nnlm.network.checkpoint import Checkpoint, load_checkpoint, load_model, without_paths
from nnlm.network.graph import Graph

pytestmark = pytest.mark.usefixtures("project")

CPU = {"device": "cpu", "threads": 1}


def test_no_file_holds_a_path_and_a_saved_model_still_works(project):
    Path("tokens.txt").write_text("<blk> 0\na 1\nb 2\nc 3\n")
    train("data.vocabulary.file=tokens.txt", max_steps=2)
    folder, model, expected = project.name.encode(), load("run", **CPU), evaluate("run")
    assert folder in Path("run/best.h5").read_bytes()
    Path("out").mkdir()
    for name in "saved.h5", "saved.safetensors":
        model.save(f"out/{name}")
    for kind in "onnx", "sherpa", "sherpa-online", "safetensors", "word2vec":
        nnlm("export", "run", f"out/{kind}", "--format", kind)
    assert [folder in path.read_bytes() for path in Path("out").iterdir()] == [False] * 7

    assert evaluate("out/saved.h5") == expected | {"data": "valid.txt"}
    nnlm(*train_arguments("init_from=out/saved.h5", "output=tuned", max_steps=1))
    os.chdir("out")
    Path("valid.txt").write_text("a b\n")
    assert "does not say where its validation set, valid.txt, is" in refusal("eval", "saved.h5", *ONE_CORE)
    assert evaluate("saved.h5", "../valid.txt")["perplexity"] == expected["perplexity"]


def test_every_kind_of_path_in_a_config_keeps_only_its_name():
    def config(folder):
        data = {
            "train": [{"path": f"{folder}a.h5", "weight": 2}, f"{folder}b.h5"],
            "valid": {"near": f"{folder}c.h5"},
            "test": f"{folder}d.h5",
            "vocabulary": {"file": f"{folder}words"},
            "units": {"type": "sentencepiece", "model": f"{folder}bpe.model"},
            "augment": {"noise": {"path": f"{folder}noise"}, "reverb": {"path": f"{folder}rooms"}},
        }
        return Config(model=model.config.model, data=data, init_from=f"{folder}old", output=f"{folder}new")

    model = saved()
    assert without_paths(Checkpoint(config("/home/data/"), model.graph, {})).config == config("")


def test_a_sentencepiece_model_loses_its_paths_and_splits_as_before(project):
    files = {"input": project / "train.txt", "model_prefix": project / "pieces"}
    sentencepiece.SentencePieceTrainer.train(**files, vocab_size=12, num_threads=1, minloglevel=2)
    assert Path("pieces.model").read_bytes().count(project.name.encode()) == 2
    nnlm("prepare", "text", "test.txt", "--sentencepiece=pieces.model", "-o", "test.h5")
    model = saved("data.units={type: sentencepiece, model: pieces.model}")
    kept = base64.b64decode(load("model.h5", **CPU).graph.schema["tokens"].units.model)
    assert project.name.encode() not in kept
    for data in "test.txt", "test.h5":
        assert evaluate("model.h5", data) == model.evaluate(data)


def test_a_model_that_never_validated_takes_no_file_by_its_name_alone():
    saved()
    assert "give DATA" in refusal("eval", "model.h5", *ONE_CORE)


def test_save_honours_a_suffix_or_refuses_it():
    model = saved()
    for name in "m.onnx", "m.PT", "m.vec", "m.npz", "m.h5.gz":
        with pytest.raises(InputError, match=f"{name}.* (does not stand for|leave that suffix out)"):
            model.save(name)
        assert not Path(name).exists()
    for name in "m", "m.ckpt", "m.0.5", "m.safetensors":
        model.save(name)
        assert Path(name).read_bytes().startswith(b"\x89HDF") == (name != "m.safetensors")
    assert sum(map(np.size, load_file("m.safetensors").values())) == len(model.parameters)
    model.parameters = np.nan * model.parameters
    with pytest.raises(InputError, match="would not load"):
        model.save("nan.h5")


def test_a_format_that_contradicts_the_suffix_is_refused():
    saved()
    for name, kind in ("m.onnx", "safetensors"), ("m.h5", "onnx"), ("m.vec.gz", "onnx"), ("m.pt", "word2vec"):
        assert "does not stand for" in refusal("export", "model.h5", name, "--format", kind)
    predict = "predict", "model.h5", "test.txt", *ONE_CORE, "-o"
    for output in ("p.h5 --format=csv", "p.csv --format=tsv", "p.npy --format=hdf5", "p.txt --format=ark"):
        assert "does not stand for" in refusal(*predict, *output.split())
    for output in "p.txt --format=tsv", "ark,t:p.txt", "p.out --format=ark":
        nnlm(*predict, *output.split())


def contents(checkpoint):
    streams = {name: asdict(spec) for name, spec in checkpoint.graph.schema.items()}
    return checkpoint.config, streams, dict(checkpoint.parameters), checkpoint.progress


def with_flags():
    """A stream with a label a sequence, and one with gaps."""
    Path("t.csv").write_text("x,y,z\n1,,0\n2,3,1\n4,5,2\n")
    nnlm("prepare", "table", "t.csv", "--targets=y", "-o", "t.h5")
    Path("t.yaml").write_text("model: {layers: [{type: mse}]}\ndata: {train: t.h5, normalize: min-max}\n")
    model = build("t.yaml", **CPU)
    schema = model.graph.schema
    assert schema["targets"].missing
    schema = {**schema, "other": type(schema["targets"])(2, counts=np.array([3, 1]), per_sequence=True)}
    model.graph = Graph(model.config.model, schema)
    model.save("model.h5")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: saved("data.units=chars", "data.reverse=true"), "m.safetensors"),
        (speech_model, "m.safetensors.gz"),
        (with_flags, "m.bin"),
    ],
)
def test_safetensors_hold_all_that_the_checkpoint_does(make, name):
    make()
    nnlm("export", "model.h5", name, "--format=safetensors")
    np.testing.assert_equal(contents(load_model(Path(name))), contents(load_checkpoint(Path("model.h5"))))
    nnlm("export", name, "m.onnx")


def test_safetensors_that_lack_a_part_of_the_model_are_refused():
    def changed(**changes):
        metadata = {key: value for key, value in (original | changes).items() if value}
        save_file(tensors, "m.safetensors", metadata)
        return "export", "m.safetensors", "m.onnx"

    for make in saved, speech_model:
        make().save("m.safetensors")
        with safe_open("m.safetensors", "numpy") as file:
            original, tensors = file.metadata(), load_file("m.safetensors")
        assert "init_from" in refusal(*changed(config=None))
        assert "'config', model.layers" in refusal(*changed(config='{"model": {"layers": 3}}'))
        assert "is damaged" in refusal(*changed(progress="3"))
    assert "export its checkpoint again" in refusal(*changed(progress=None))  # only text does without
    del tensors["output.bias"]
    assert "'output.bias' is not an array" in refusal(*changed())
