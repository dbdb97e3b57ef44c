import runpy
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def script(monkeypatch):
    """Loads a recipe's script with the imports that run.sh gives it, and returns its names."""

    def load(name):
        monkeypatch.syspath_prepend(RECIPES)
        monkeypatch.syspath_prepend((RECIPES / name).parent)
        return runpy.run_path(str(RECIPES / name))

    return load
