"""Each test works in a folder of its own, which holds a tiny project."""

import shutil
from contextlib import chdir

import pytest
from runs import train, write_project


@pytest.fixture(autouse=True)
def _in_project(project):
    """Without each test asking for it."""


@pytest.fixture(scope="session")
def _first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_project(folder)
    with chdir(folder):
        train()
    return folder / "run"


@pytest.fixture
def trained(project, _first_run):
    """The project's finished run."""
    return shutil.copytree(_first_run, project / "run")
