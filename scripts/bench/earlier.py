"""An earlier commit of nnlm as a rival. Its process runs this file, so the top imports nothing of nnlm's."""

import compileall
import json
import os
import subprocess
import sys
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parents[2]
PYTHON = [sys.executable, "-P"]  # without the working folder on its path, where another nnlm may be


def check_out(revision, tree):
    """Write the commit's package and scripts into `tree`, with their bytecode, as an install has it."""
    command = ["git", "-C", ROOT, "archive", "--end-of-options", revision, "nnlm", "scripts/bench"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        raise click.BadParameter(archive.stderr.decode().strip(), param_hint="--against")
    tree.mkdir()
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    compileall.compile_dir(tree, quiet=1)


def environment(tree):
    """In which `nnlm` and `bench` are those of this tree."""
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(tree / "scripts")])}


class Earlier(subprocess.Popen):
    """Like a Remote, for that commit's own contestant, on today's config and corpus.

    It cannot be one, since multiprocessing would import today's benchmark, and so today's nnlm, first.
    """

    def __init__(self, tree, workload, corpus, device, threads):
        given = workload.config, corpus, device, threads, *workload.settings
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([*PYTHON, __file__, *map(str, given)], env=environment(tree), **pipes)
        self._answer()

    def __call__(self, method, *arguments):
        print(json.dumps([method, *arguments]), file=self.stdin, flush=True)
        return self._answer()

    def _answer(self):
        if not (line := self.stdout.readline()):
            raise click.ClickException("the earlier commit cannot train this workload; its error is above")
        return json.loads(line)


def _serve(config, corpus, device, threads, *settings):
    """Answer once when ready, and then once for each call."""
    from bench.contestants import Nnlm
    from bench.workloads import Workload

    contestant = Nnlm(Workload(Path(config), "", settings=settings), Path(corpus), device, int(threads))
    print("null", flush=True)
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(contestant, method)(*arguments)), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
