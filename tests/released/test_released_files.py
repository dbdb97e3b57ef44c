"""Files that a release wrote. Never regenerate them: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
from runs import evaluate, train

CASES = [
    pytest.param(path.parent, name, expected, id=f"{path.parent.name}-{name}")
    for path in sorted(Path(__file__).parent.glob("*/expected.json"))
    for name, expected in json.loads(path.read_text()).items()
]


@pytest.mark.parametrize("folder, name, expected", CASES)
def test_a_released_checkpoint_gives_its_figures_and_resumes(folder, name, expected, tmp_path, monkeypatch):
    def check(figures):
        report = evaluate("run/last.h5", f"{name}.h5")
        assert {key: report[key] for key in figures} == pytest.approx(figures, rel=1e-4, abs=1e-5)

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    Path(f"{name}-last.h5").rename("run/last.h5")
    check(expected["saved"])
    train("output=run", config=f"{name}.yaml", max_steps=9)
    check(expected["at_step_9"])
