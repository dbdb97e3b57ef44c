import gzip
from pathlib import Path

import pytest
from runs import CONFIG, bits, refusal, report, train

from nnlm.config.load import load_config

pytestmark = pytest.mark.usefixtures("project")

FULL = """\
model:
  layers:
    - {type: embedding, size: 128, context: 2}
    - {type: fsmn, size: 512, order: 20, filter: scalar}     # or vector
    - {type: linear, size: 512, activation: relu}
    - {type: nce, noise: 256}
data:
  train: ptb.train.txt
  valid: ptb.valid.txt
  test: ptb.test.txt
training:
  mode: unordered
  batch_size: 16
  chunk_size: 32
  epochs: 10
  max_steps: null
  checkpoint_every: 1000
  seed: 0
  optimizer: {type: sgd, learning_rate: 0.4, momentum: 0.9, weight_decay: 4e-5}
  clip: {type: norm, threshold: 1.0, scope: global}
  schedule: {type: newbob}
output: exp/ptb
"""
BLOCKS = """\
blocks:
  elman:
    - {name: h, type: linear, size: 64, activation: tanh, from: [input, input@-1, h@-1]}
layers:
  - {type: embedding, size: 64}
  - {block: elman, repeat: 2}
  - {type: softmax}
"""


def load(text, *settings, name="config.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    return load_config(Path(name), settings)


def test_a_full_config_loads():
    training = load(FULL).training
    assert (training.optimizer.weight_decay, training.max_steps, training.schedule.type) == (
        4e-5,
        None,
        "newbob",
    )


def test_defaults(project):
    text = "model: {layers: [{type: linear, size: 4}, {type: nce}]}\ndata: {train: t}"
    config = load(text, name="sub/small.yaml")
    linear, nce = config.model.layers
    assert config.output == project / "exp/small"
    assert (config.training.mode, config.training.optimizer.type) == ("unordered", "adamw")
    assert (linear.activation, linear.bias, nce.ln_z) == ("none", True, 0)


@pytest.mark.parametrize(
    "saved", ["\ufeff" + FULL, FULL.replace("\n", "\r\n"), FULL.replace(": ", ":\t"), "---\n" + FULL + "\t\n"]
)
def test_the_editor_does_not_matter(saved):
    assert load(saved) == load(FULL)


def test_paths_are_relative_to_where_they_are_written(project):
    config = load(CONFIG, "data.valid=2024", "data.test=null", name="sub/config.yaml")
    assert (config.data.train, config.output) == (project / "sub/train.txt", project / "sub/run")
    assert (config.data.valid, config.data.test) == (project / "2024", None)
    assert load_config(Path("sub/config.yaml"), ["output=a"], Path("b")).output == project / "b"


def test_a_linked_archive_is_known_by_the_name_of_the_link():
    Path("blob").write_bytes(gzip.compress(b"one two\n"))
    Path("train.gz").symlink_to("blob")
    assert report("info", "config.yaml", "--set", "data.train=train.gz")["vocabulary_size"] == 4


def test_a_model_in_its_own_file():
    load("model: m.yaml\ndata: {train: ../train.txt}", "model={layers: [{type: nce}]}", name="sub/c.yaml")
    Path("sub/m.yaml").write_text(BLOCKS)
    facts = report("info", "sub/c.yaml", "--set", "model.blocks.elman.0.size=5")
    assert [(layer["width"], layer["loop"]) for layer in facts["layers"][1:3]] == [(5, 1), (5, 2)]
    Path("other.yaml").write_text(BLOCKS.replace("repeat: 2", "repeat: 0"))
    message = refusal("info", "sub/c.yaml", "--set", "model=other.yaml")
    assert "other.yaml:6: model.layers.1.repeat: should be greater" in message


def test_set_takes_indices_and_yaml_values():
    config = load(
        CONFIG,
        "model.layers[0].size=3",
        "model.layers.-1.noise=1_000",
        "training.optimizer={type: sgd, weight_decay: 4e-5}",
        "training.schedule.warmup_steps=7",
        "training.clip=null",
    )
    training = config.training
    assert (config.model.layers[0].size, config.model.layers[2].noise) == (3, 1000)
    assert (training.optimizer.type, training.optimizer.weight_decay, training.clip) == ("sgd", 4e-5, None)
    assert (training.schedule.type, training.schedule.warmup_steps) == ("constant", 7)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs", "epoch", ":13: training.epoch: unknown key; did you mean 'epochs'?"),
        ("order", "ordr", ":4: model.layers.1.ordr: unknown key; did you mean 'order'?"),
        (
            "type: fsmn",
            "type: fsnm",
            ":4: model.layers.1.type: 'fsnm' is not a choice here; did you mean 'fsmn'?",
        ),
        ("type: fsmn", "block: x", ":4: model.layers.1.size: unknown key"),
        ("type: fsmn, ", "", ":4: model.layers.1.type: this key is required"),
        (", size: 8", "", ":3: model.layers.0.size: this key is required"),
        ("size: 8}", "size: 0}", ":3: model.layers.0.size: should be greater than or equal to 1 (found 0)"),
        ("0.02", "fast", ":14: training.optimizer.learning_rate: should be a valid number"),
        (
            "constant",
            "cosin",
            ":15: training.schedule.type: 'cosin' is not a choice here; did you mean 'cosine'?",
        ),
        ("chunk_size", "batch_size", ":12: the key 'batch_size' is repeated"),
        ("  train: train.txt\n", "", ":6: data.train: this key is required"),
        ("  valid", "\tvalid", "indent with spaces"),
        ("epochs: ", "epochs:\xa0", "no-break spaces"),
        ("noise: 16}", "noise: 16", "on line 5"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    Path("config.yaml").write_text(CONFIG.replace(old, new), "utf-8")
    found = refusal("train", "config.yaml")
    assert found.startswith("nnlm: error: config.yaml:")
    assert message in found


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("training.epochs", "write KEY=VALUE"),
        (".=3", "write KEY=VALUE"),
        ("training.epochs=1.5", "should be a valid integer"),
        ("training.optimiser.learning_rate=1", "did you mean 'optimizer'?"),
        ("model.layers.-1.noise=0", "model.layers.2.noise: should be greater"),
        ("model.layers.3.size=1", "'model.layers' has no '3'"),
        ("training.seed=[", "expected"),
        ("training.optimizer.betas=[0.9]", "betas.1: this key is required"),
    ],
)
def test_a_mistake_in_an_option_is_blamed_on_it(option, message):
    found = refusal("train", "config.yaml", "--set", option)
    assert found.startswith(f"nnlm: error: --set {option}:")
    assert message in found


@pytest.mark.parametrize("value", ["!!bool maybe", "!!timestamp x", "!!int [1]", "!!float ''", "!!map [1]"])
def test_a_value_that_belies_its_tag_is_refused(value):
    Path("config.yaml").write_text(CONFIG.replace("epochs: 2", f"epochs: {value}"))
    assert "config.yaml: not usable as YAML: a value is not of the type" in refusal("train", "config.yaml")


def test_a_path_with_a_nul_is_refused():
    Path("config.yaml").write_text(CONFIG.replace("valid.txt", '"a\\0"'))
    assert "data.valid: 'a\\x00' holds a NUL" in refusal("train", "config.yaml")


def test_the_resolved_config_resumes_its_run():
    Path("model.yaml").write_text(BLOCKS.replace(", activation: tanh", "").replace(", h@-1", ""))
    train("model=model.yaml", "output=whole", max_steps=9)
    train("model=model.yaml", max_steps=4)
    assert load_config(Path("run/config.yaml")) == load_config(
        Path("config.yaml"), ["model=model.yaml", "training.max_steps=4"]
    )
    assert "resuming at step 4" in train(config="run/config.yaml", max_steps=9).stderr
    assert bits("run/last.h5") == bits("whole/last.h5")
