"""The manual's examples, the config's JSON Schema, and the shape of the recipes."""

import json
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import click
import jsonschema
import pytest
from manual import REFERENCE, ROOT, WITH_NNLM, blocks, example, run_script
from recorded import record, sweep
from runs import CONFIG, ONE_CORE, metrics, nnlm, snapshot, write_project

from nnlm.cli.main import main
from nnlm.config.load import load_config
from nnlm.config.yaml_text import parse_yaml
from nnlm.errors import InputError

pytestmark = pytest.mark.usefixtures("project")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def opening(name, language="sh"):
    """A page's first example."""
    return blocks(REFERENCE / name, language)[0]


@pytest.fixture
def demo(trained):
    """A tiny stand-in for the folder that `nnlm init demo` makes."""
    write_project(Path("demo"))
    trained.rename("demo/run")


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("text.md", "tokens"),
        ("runs.md", "parameters"),
        ("evaluation.md", "perplexity"),
        ("scoring.md", "the value"),
    ],
)
def test_a_pages_opening_commands_print_their_result(demo, name, printed):
    assert printed in run_script(opening(name))


@pytest.mark.parametrize(
    ("name", "written"), [("export.md", "vectors.vec"), ("performance.md", "demo/profiled/best.h5")]
)
def test_a_pages_opening_commands_write_their_result(demo, name, written):
    run_script(opening(name))
    assert Path(written).exists()


@pytest.mark.parametrize("name", ["config.md", "layers.md", "fine-tuning.md"])
def test_a_pages_opening_config_trains(demo, name):
    Path("example.yaml").write_text(opening(name, "yaml"))
    nnlm("train", "example.yaml", "--output=example", "--set=training.max_steps=1", *ONE_CORE)
    assert metrics("example")[-1]["step"] == 1


def test_the_error_message_in_the_manual_is_the_real_one(demo):
    command, message = opening("commands.md", "console").splitlines()
    assert nnlm(*shlex.split(command.removeprefix("$ nnlm")), code=2).stderr.strip() == message


def test_the_speech_data_pages_opening_commands_run():
    record("data/train/utt.wav", sweep())
    Path("data/train/wav.scp").write_text("utt data/train/utt.wav\n")
    Path("data/train/text").write_text("utt a b\n")
    assert "features" in run_script(opening("speech-data.md"))


def test_the_decoders_example_gives_what_it_says():
    exec("import nnlm\n" + example(REFERENCE / "python.md", "python", "Decoder"), names := {})
    assert (names["best"].text, names["partial"], names["final"]) == ("ab", "a", names["best"])


def test_the_kaldi_recipe_decodes_as_the_manual_says():
    pipeline = example(REFERENCE / "prediction.md", "sh", "latgen")
    assert " ".join(pipeline.split()) in " ".join((ROOT / "recipes/fsdd/kaldi.sh").read_text().split())


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    tables = "".join(re.findall(r"^\|.*", readme.read_text("utf-8"), re.MULTILINE))
    assert sorted(ROOT / path for path in re.findall(r"\]\((.*?)\)", tables)) == pages


def options(command):
    if isinstance(command, click.Group):
        names = command.list_commands(click.Context(command))
        return [each for name in names for each in options(command.get_command(None, name))]
    return [each for each in command.params if isinstance(each, click.Option)]


def test_the_reference_names_every_option():
    text = "".join(page.read_text("utf-8") for page in REFERENCE.glob("*.md"))
    named = set(re.findall(r"(?<![\w-])--?[a-z][a-z0-9-]*", text))
    assert not [each.opts for each in options(main) if named.isdisjoint(each.opts + each.secondary_opts)]


def test_every_command_in_the_manual_parses():
    scripts = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"(?:^| )nnlm ((?:'[^'\n]*'|[^|>#\n])*)", scripts, re.MULTILINE)
    assert len(commands) > 30
    for words in map(shlex.split, commands):
        command = main
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        command.make_context("nnlm", words)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
        text = (page.parent / target if target else page).read_text("utf-8")
        text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)  # a comment in an example is no heading
        headings = [re.sub(r"[^\w -]", "", line).lower() for line in re.findall(r"^#+ (.*)", text, re.M)]
        assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (target, anchor)


def test_the_paths_in_the_manual_exist():
    text = "".join(page.read_text("utf-8") for page in [*PAGES, ROOT / "CHANGELOG.md"])
    paths = re.findall(r"(?<![\w/-])(?:nnlm|tests|scripts|examples|configs|recipes)/[\w./*-]*", text)
    assert len(paths) > 50
    assert not [path for path in paths if not any(ROOT.glob(path.rstrip("./").replace("NAME", "*")))]


def names_in(text):
    """The words of each Python name in backticks."""
    quoted = re.findall(r"`@?([A-Za-z_][\w.]*)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return {word for name in quoted for word in name.split(".")}


def words_of(*files):
    return {word for file in files for word in re.findall(r"\w+", file.read_text("utf-8"))}


def test_the_architecture_names_what_is_in_the_source():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert not names_in(page) - words_of(*ROOT.glob("nnlm/**/*.py"))
    rows = re.findall(r"^\|.*\| `(nnlm/\S+)` \|(.*)", page, re.MULTILINE)
    assert rows
    for file, change in rows:
        assert not names_in(change) - words_of(ROOT / file), file


def test_the_architecture_lists_the_packages_in_their_order():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    cells = re.findall(r"^\| (`.*?) \|", page.split("\n## ")[1], re.MULTILINE)
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    assert list(map(names_in, cells)) == [set(layer.split(" | ")) for layer in contract["layers"]]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(nnlm("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_reader_and_the_schema_accept_every_example(validator, demo):
    files = [Path("demo/run/config.yaml"), *ROOT.glob("configs/*.yaml"), ROOT / "nnlm/data/text/starter.yaml"]
    for text in [path.read_text() for path in files] + [b for page in PAGES for b in blocks(page, "yaml")]:
        part = parse_yaml(text, "example").data
        part = {"layers": part} if isinstance(part, list) else part
        whole = {"data": {"train": "x"}} | ({"model": part} if "layers" in part else part)
        Path("example.yaml").write_text(json.dumps(whole))
        load_config(Path("example.yaml"))
        validator.validate(whole)


@pytest.mark.parametrize(
    ("old", "new", "valid"),
    [
        ("constant", "{decay_fraction: 0.5}", True),
        ("{learning_rate: 0.02}", "muon", True),
        ("fsmn, size: 16, order: 3", "fofe, alpha: 0.5, from: embedding1", True),
        ("epochs: 2", "clip: none", True),
        ("train.txt", "[a, {path: b, weight: 0.5}]", True),
        ("valid.txt", "{news: a, books: b}", True),
        ("train.txt", "[{weight: 0.5}]", False),
        ("epochs", "epoch", False),
        ("constant", "cosin", False),
        ("learning_rate: 0.02", "momentum: 0.5", False),
        ("type: fsmn, ", "", False),
        ("size: 8}", "size: 0}", False),
        ("noise: 16", "order: 3", False),
        ("  train: train.txt\n", "", False),
    ],
)
def test_the_schema_agrees_with_the_reader(validator, old, new, valid):
    Path("config.yaml").write_text(CONFIG.replace(old, new))
    assert validator.is_valid(parse_yaml(CONFIG.replace(old, new), "config").data) == valid
    if valid:
        load_config(Path("config.yaml"))
    else:
        with pytest.raises(InputError):
            load_config(Path("config.yaml"))


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*/run.sh")), ids=lambda path: path.parent.name)
def test_recipes_share_a_shape(recipe):
    assert "\nset -euo pipefail\n" in recipe.read_text()
    assert re.search(r"Stages: 0 .*\nUsage: .*--stage N", subprocess.check_output([recipe, "-h"], text=True))
    phrase = ["hey nova"] if recipe.parent.name == "phrase" else []
    result = subprocess.run([recipe, *phrase, "no such folder"], capture_output=True, text=True)
    assert result.returncode == 2 and "no such folder is not a folder" in result.stderr


def test_a_recipe_takes_paths_with_spaces_and_may_be_run_again():
    Path("my data").mkdir()
    for split in ("train", "valid", "test"):
        shutil.copy(f"{split}.txt", f"my data/ptb.{split}.txt")
    recipe = ROOT / "recipes/ptb/run.sh"
    command = [recipe, "--model", "fast-unordered", "--output", "my runs", "my data", "--"]
    command.append("--set=training.max_steps=2")
    first, before = subprocess.check_output(command, env=WITH_NNLM), snapshot("my runs/fast-unordered")
    assert first.count(b"tokens, unordered") == 4 and first.count(b"n-gram") == 2
    assert subprocess.check_output(command, env=WITH_NNLM) == first
    assert snapshot("my runs/fast-unordered") == before


def test_shell_scripts_are_clean():
    scripts = [ROOT / ".ci/run", *ROOT.glob("scripts/*.sh"), *ROOT.glob("recipes/**/*.sh")]
    command = ["shellcheck", "--external-sources", *scripts]
    result = subprocess.run(command, cwd=ROOT, env=WITH_NNLM, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
