"""Reading the manual's examples, and running them in a shell."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
GUIDES, REFERENCE = ROOT / "docs/guides", ROOT / "docs/reference"
WITH_NNLM = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def example(page, language, containing):
    """The page's only example that contains this text."""
    (block,) = (each for each in blocks(page, language) if containing in each)
    return block


def run_script(script):
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script], env=WITH_NNLM, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
