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
    """Like a Remote, for that commit's own contestant, on today's config.

    It writes its own corpus of the same data, since it may not read today's format.

    It cannot be one, since multiprocessing would import today's benchmark, and so today's nnlm, first.
    """

    def __init__(self, workload, options):
        tree, data = options.earlier, (options.earlier, options.text, options.speech)
        given = workload.config, workload.words, workload.settings, data, options.device, options.threads
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([*PYTHON, __file__, json.dumps(given, default=str)], env=environment(tree), **pipes)
        self._answer()

    def __call__(self, method, *arguments):
        print(json.dumps([method, *arguments]), file=self.stdin, flush=True)
        return self._answer()

    def _answer(self):
        if not (line := self.stdout.readline()):
            raise click.ClickException("the earlier commit cannot train this workload; its error is above")
        return json.loads(line)


def _serve(config, words, settings, data, device, threads):
    """Answer once when ready, and then once for each call."""
    from bench.contestants import Nnlm
    from bench.workloads import Workload

    workload = Workload(Path(config), "", words, tuple(settings))
    contestant = Nnlm(workload, workload.corpus(*(path and Path(path) for path in data)), device, threads)
    precision = contestant.settings.precision
    if precision != "float32" and not contestant.parameters.ops.device.has(precision):
        sys.exit(f"that commit has no {precision} on this device")
    print("null", flush=True)
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(contestant, method)(*arguments)), flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
