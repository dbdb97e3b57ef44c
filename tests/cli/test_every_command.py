"""What holds for all commands."""

from pathlib import Path

import click
import h5py
import pytest
from click.testing import CliRunner
from every_command import COMMANDS, FREE_TEXT, WRITTEN, arguments, each_parameter, good, write_inputs
from runs import nnlm, refusal, snapshot, train_arguments

from nnlm.backend.cuda import open_cuda
from nnlm.cli.flags import flag
from nnlm.cli.main import main
from nnlm.errors import InputError, spelling_options

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture(autouse=True)
def _inputs(project):
    write_inputs()


def _foreign_hdf5(path):
    with h5py.File(path, "w") as file:
        file["weights"] = [[[1.0]]]


BAD_FILES = {
    "missing": lambda path: None,
    "empty": Path.touch,
    "folder": Path.mkdir,
    "latin1": lambda path: path.write_bytes("café\n".encode("latin-1")),
    "utf16": lambda path: path.write_bytes("a b\n".encode("utf-16")),
    "truncated": lambda path: path.write_bytes(Path("run/best.h5").read_bytes()[:5000]),
    "foreign": _foreign_hdf5,
}
each_bad_file = pytest.mark.parametrize("fault", BAD_FILES)


@pytest.mark.parametrize("command", COMMANDS)
def test_good_input_is_accepted(trained, command):
    result = nnlm(*arguments(command))
    assert "\r" not in result.output
    assert "device:" not in result.stdout


@pytest.mark.slow
@each_bad_file
@each_parameter(lambda parameter: isinstance(parameter.type, click.Path) and parameter.name not in WRITTEN)
def test_a_bad_file_is_refused_by_name(trained, command, name, fault):
    Path(good(command)["output"]).write_text("must survive")
    BAD_FILES[fault](Path("bad_file"))
    if (command, name, fault) == ("score", "text", "empty"):  # no lines, no answers
        assert nnlm(*arguments(command, text="bad_file")).stdout == ""
        return
    assert "bad_file" in refusal(*arguments(command, **{name: "bad_file"}))


@each_bad_file
@pytest.mark.parametrize(
    "key", ["model", "init_from", "data.train", "data.valid", "data.test", "data.vocabulary.file"]
)
def test_a_bad_file_in_a_config_is_refused_by_name(trained, key, fault):
    BAD_FILES[fault](Path("bad_file"))
    assert "bad_file" in refusal(*train_arguments(f"{key}=bad_file", "output=new/run"))


@pytest.mark.slow
@pytest.mark.parametrize("value", ["nonsense", "-1"])
@each_parameter(
    lambda parameter: (
        not isinstance(parameter.type, click.Path | click.types.BoolParamType)
        and parameter.name not in FREE_TEXT
    )
)
def test_a_bad_value_is_refused(trained, command, name, value):
    value = "99999" if (name, value) == ("high_frequency", "-1") else value  # which counts down from the top
    if name.endswith(("penalty", "lm_cost_weight", "also_weight", "boost")) and value == "-1":
        value = "nan"  # a negative one has a meaning
    before = snapshot()
    result = nnlm(*arguments(command, **{name: value}), code=2)
    assert value in result.stderr.splitlines()[-1]
    assert (result.stdout, snapshot()) == ("", before)


@each_parameter(lambda parameter: parameter.name == "device")
def test_cuda_never_falls_back(trained, command, name):
    with pytest.raises(InputError) as absent, spelling_options(flag):
        open_cuda(99)
    assert str(absent.value) in refusal(*arguments(command, device="cuda:99"))


@pytest.mark.parametrize(
    "damage", ["config", "parameters/output.bias", "streams/tokens/vocabulary", "progress"]
)
@each_parameter(lambda parameter: parameter.name == "checkpoint")
def test_an_incomplete_checkpoint_is_refused(trained, command, name, damage):
    with h5py.File("run/best.h5", "r+") as file:
        del file[damage]
    assert "best.h5 is damaged" in refusal(*arguments(command, checkpoint="run"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"  nnlm {command} " in nnlm(*command.split(), "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("typed", "offered"), [("nnlm resc", "rescore"), ("nnlm eval run --mode s", "streamed")]
)
def test_the_shell_completes_words(typed, offered):
    asked = {"_NNLM_COMPLETE": "bash_complete", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert CliRunner().invoke(main, env=asked).stdout == f"plain,{offered}\n"
