"""Layer types from outside nnlm: the example package, other packages with faults, and a user's own script."""

import json
import shutil
import sys
import zipfile
from pathlib import Path
from typing import Literal

import h5py
import jsonschema
import numpy as np
import onnxruntime
import pytest
import yaml
from cases import chunks_of, for_cases
from hatchling.builders.wheel import WheelBuilder
from network_rig import check_finite_differences, random_parameters
from runs import CHAIN_PERPLEXITY, CONFIG, ONE_CORE, bits, evaluate, refusal, train, train_arguments
from runs import nnlm as command
from safetensors.numpy import load_file

import nnlm
from nnlm.layers import Entry, Layer, registry
from nnlm.layers.linear import Linear
from nnlm.network.checkpoint import load_checkpoint

pytestmark = pytest.mark.usefixtures("project")

EXAMPLE = Path(__file__).parents[2] / "examples/gate"
CPU = {"device": "cpu", "threads": 1}


def use_layer(name):
    """Put it before the output of the project's model."""
    Path("config.yaml").write_text(
        CONFIG.replace("    - {type: nce", f"    - {{type: {name}}}\n    - {{type: nce")
    )


@pytest.fixture(autouse=True)
def restart(monkeypatch):
    """A function that forgets all outside types, as a new process would."""
    built_in = dict(registry._types)

    def forget():
        monkeypatch.setattr(registry, "_types", dict(built_in))
        monkeypatch.setattr(registry, "_looked_up", set())
        for module in "nnlm_gate", "other_layers":
            sys.modules.pop(module, None)

    forget()
    yield forget
    forget()


@pytest.fixture
def site(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("site")
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def gate(site, project, tmp_path_factory):
    """The example's wheel, installed, and a project that uses it."""
    (wheel,) = WheelBuilder(str(EXAMPLE)).build(
        directory=tmp_path_factory.mktemp("dist"), versions=["standard"]
    )
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    use_layer("gate")


def install_other(site, offer, source):
    """A package that offers one entry point."""
    folder = site / "other-1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: other\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(f"[nnlm.layers]\n{offer}\n")
    (site / "other_layers.py").write_text(source)


def test_the_example_has_under_40_lines():
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("*.*") if path.is_file()) < 40


@for_cases(
    {
        "text": ("type: embedding, size: 4", "type: gate", "type: softmax"),
        "on-the-features": ("type: gate", "type: mse"),
        "on-a-loop": ("type: linear, size: 3, from: [features, g@-1]", "name: g, type: gate", "type: mse"),
    }
)
def test_its_gradients_match_finite_differences(gate, cpu, case):
    check_finite_differences(random_parameters(cpu, case), chunks_of(case))


def test_it_computes_its_formula(gate):
    with h5py.File("series.h5", "w") as file:
        for name in "features", "targets":
            file[f"{name}/data"], file[f"{name}/offsets"] = np.eye(3), [0, 3]
    Path("config.yaml").write_text("model: {layers: [{type: gate}, {type: mse}]}\ndata: {train: series.h5}")
    model, x = nnlm.build("config.yaml", **CPU), np.random.default_rng(0).normal(0, 3, (5, 3))
    model.save("m.safetensors")
    weights = load_file("m.safetensors")
    expected = x / (1 + np.exp(-x @ weights["gate1.weight"])) @ weights["output.weight"]
    np.testing.assert_allclose(model.predict({"features": x})[0], expected, atol=1e-5)


def test_it_learns_and_resumes_to_the_same_bits(gate, restart):
    train("output=whole")
    assert evaluate("whole")["perplexity"] < 1.1 * CHAIN_PERPLEXITY
    train(max_steps=7)
    restart()
    assert "resuming at step 7" in train().stderr
    assert "gate1.weight" in bits("run/last.h5")
    assert bits("run/last.h5") == bits("whole/last.h5")


@pytest.mark.slow
def test_it_trains_alike_on_both_devices(gate, cuda, monkeypatch):
    monkeypatch.setattr("nnlm.backend.cuda.open_cuda", lambda *_, **__: cuda)
    start, settings = nnlm.build("config.yaml", **CPU), ["training.max_steps=4", "training.optimizer=sgd"]
    start.save("start.h5")
    for device in "cpu", "cuda":
        nnlm.train("config.yaml", settings, output=device, device=device)
    before, on_cpu, on_cuda = (
        load_checkpoint(Path(path)).parameters for path in ("start.h5", "cpu/last.h5", "cuda/last.h5")
    )
    assert np.abs(on_cpu["gate1.weight"] - before["gate1.weight"]).max() > 1e-5
    for name, values in on_cpu.items():
        np.testing.assert_allclose(on_cuda[name], values, atol=1e-6)


def test_it_steps_and_exports(gate, restart):
    train(max_steps=20)
    restart()
    command("export", "run", "m.onnx")
    model, state, rows = nnlm.load("run", **CPU), None, []
    ids = [model.vocabulary.index(word) for word in ("</s>", "a", "b", "</s>")]
    for symbol in ids[:-1]:
        log_probs, state = model.step([symbol], state)
        rows.append(log_probs[0])
    assert np.array(rows)[range(3), ids[1:]].sum() == pytest.approx(model.score(["a b"])[0], rel=1e-5)
    session = onnxruntime.InferenceSession("m.onnx")
    zeros = {each.name: np.zeros((1, *each.shape[1:]), np.float32) for each in session.get_inputs()[1:]}
    np.testing.assert_allclose(session.run(None, {"tokens": [ids[:-1]]} | zeros)[0][0], rows, atol=1e-5)


def test_the_schema_and_the_hints_know_it(gate, restart):
    def is_valid():
        return validator.is_valid(yaml.safe_load(Path("config.yaml").read_text()))

    validator = jsonschema.Draft202012Validator(json.loads(command("schema").stdout))
    assert is_valid()
    use_layer("gate, size: 3")
    assert not is_valid()
    assert "config.yaml:5: model.layers.2.size: unknown key" in refusal("info", "config.yaml")
    restart()
    use_layer("gaet")
    assert not is_valid()
    assert "did you mean 'gate'?" in refusal("info", "config.yaml")
    assert "nnlm_gate" not in sys.modules


def test_without_its_package_it_is_refused_by_name(gate, site, restart):
    train(max_steps=2)
    command("export", "run", "m.safetensors")
    shutil.rmtree(next(site.glob("*.dist-info")))  # the module stays, and must not be imported
    restart()
    Path("adapt.yaml").write_text("init_from: run\ndata: {train: train.txt}\n")
    for arguments in (
        ("eval", "run", *ONE_CORE),
        ("eval", "m.safetensors", "test.txt", *ONE_CORE),
        ("export", "run", "m.onnx"),
        ("info", "run"),
        train_arguments(),
        train_arguments(config="adapt.yaml"),
    ):
        message = refusal(*arguments)
        assert "'gate'" in message and "install" in message and "damaged" not in message
    assert "nnlm_gate" not in sys.modules


@pytest.mark.parametrize("name", ["other_layers", "other_layers:Mine", "other_layers.Mine"])
def test_a_type_is_never_taken_for_a_module(site, name):
    (site / "other_layers.py").write_text("")
    use_layer(f"'{name}'")
    assert f"'{name}' is not a choice" in refusal("info", "config.yaml")
    assert "other_layers" not in sys.modules


def test_built_in_types_read_no_entry_points(monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda **_: pytest.fail("they were read"))
    assert "fsmn" in command("info", "config.yaml").stdout


def layer_source(name):
    imports = "from typing import Literal\nfrom nnlm.layers import Layer\n"
    return f"{imports}class Mine(Layer):\n    type: Literal['{name}'] = '{name}'\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import its_dependency", "fails to import (ModuleNotFoundError: No module named 'its_dependency')"),
        ("", "fails to import (AttributeError"),
        ("Mine = 3", "is no subclass of Layer"),
        (layer_source("another"), 'with `type: Literal["mine"]`'),
    ],
)
def test_a_faulty_entry_point_is_named_and_harms_no_other_model(site, source, message):
    install_other(site, "mine = other_layers:Mine", source)
    command("info", "config.yaml")
    use_layer("mine")
    for found in refusal("info", "config.yaml"), refusal("schema"):
        assert "the package other offers the layer 'mine' as other_layers:Mine" in found
        assert message in found


def test_a_class_without_its_passes_is_refused(site):
    install_other(site, "mine = other_layers:Mine", layer_source("mine"))
    use_layer("mine")
    assert "'mine' lacks backward and forward" in refusal("info", "config.yaml")


def test_two_packages_may_not_offer_one_name(gate, site, restart):
    train(max_steps=1)
    install_other(site, "gate = other_layers:Mine", layer_source("gate"))
    for arguments in ("info", "config.yaml"), ("eval", "run", *ONE_CORE):
        restart()
        message = refusal(*arguments)
        assert all(part in message for part in ("nnlm_gate.Gate", "other_layers.Mine", "type 'gate'"))


def test_a_built_in_type_cannot_be_replaced(site):
    install_other(site, "lstm = other_layers:Mine", layer_source("lstm"))
    assert "both nnlm.layers.recurrent.Lstm and other_layers.Mine" in refusal("schema")


def define_copy():
    class Copy(Layer):
        type: Literal["copy"] = "copy"

        def forward(self, io, span):
            io.ops.total(io.input[span], None, io.output[span], add=False)

        def backward(self, io, span):
            io.ops.total(io.output.error(span), None, *io.input.sink(span))

    return Copy


def test_a_class_in_a_script_trains_and_loads_and_without_a_form_is_not_exported():
    expected = nnlm.train("config.yaml", ["training.max_steps=3"], output="plain", **CPU).parameters
    use_layer("copy")
    define_copy()
    newest = define_copy()  # as when a notebook's cell is run again
    nnlm.train("config.yaml", ["training.max_steps=3"], **CPU)
    model = nnlm.load("run", **CPU)
    assert type(model.config.model.layers[2]) is newest
    np.testing.assert_allclose(model.parameters, expected, atol=1e-6)
    assert "layer 'copy1': 'copy' has no ONNX form" in refusal("export", "run", "m.onnx")
    assert model.export("m.safetensors").format == "safetensors"


def test_a_block_of_other_layers_needs_no_passes_and_may_share_a_class_name():
    class Noise(Entry):  # the name of a section of data.augment
        type: Literal["bottleneck"] = "bottleneck"
        size: int = 2

        def expand(self):
            return [Linear(name="down", size=self.size), Linear(name="up", size=16)]

    use_layer("bottleneck, size: 3")
    nnlm.build("config.yaml", **CPU).save("m.h5")
    assert nnlm.load("m.h5", **CPU).shapes["bottleneck1.down.weight"] == (16, 3)
    schema = json.loads(command("schema").stdout)
    assert "snr" in schema["$defs"]["Noise"]["properties"]
    jsonschema.validate(yaml.safe_load(Path("config.yaml").read_text()), schema)
