"""Every command that takes a checkpoint takes nnlm's own safetensors."""

from pathlib import Path

import pytest
from every_command import arguments, commands_with, good, write_inputs
from runs import nnlm, report

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("command", [each for each in commands_with("checkpoint") if each != "export"])
def test_it_gives_the_checkpoints_result(trained, command):
    write_inputs()
    nnlm("export", good(command)["checkpoint"], "m.safetensors")
    more, output = (
        {"generate": ["--seed=1"], "score": ["test.txt"], "eval": ["test.txt"]}.get(command, []),
        good(command)["output"],
    )
    results = []
    for checkpoint in good(command)["checkpoint"], "m.safetensors":
        words = arguments(command, checkpoint=checkpoint)
        printed = nnlm(*words, *more).stdout
        results.append((printed, Path(output).exists() and Path(output).read_bytes()))
    assert results[0] == results[1] and any(results[0])


def test_info_describes_it(trained):
    nnlm("export", "run", "m.safetensors")
    assert report("info", "m.safetensors") == report("info", "run")
