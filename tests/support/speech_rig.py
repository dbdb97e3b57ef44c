"""Runs `nnlm prepare` in the working directory, and reads what it wrote."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from click.testing import CliRunner

from nnlm.cli.main import main
from nnlm.data.corpus.reader import Corpus


def invoke(command, *more, stdin=None):
    arguments = ["prepare", *command.split(), *more, "-o", "out.h5"]
    return CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)


def prepared(command, *more, stdin=None):
    """Each stream as a mapping from keys to sequences."""
    result = invoke(command, *more, stdin=stdin)
    assert result.exit_code == 0, result.output
    with Corpus(Path("out.h5")) as corpus:
        found = SimpleNamespace(keys=corpus.keys(), streams=corpus.streams, stderr=result.stderr)
        for name, stream in corpus.streams.items():
            sequences = np.split(np.concatenate(list(stream.blocks())), stream.offsets[1:-1])
            setattr(found, name, dict(zip(found.keys, sequences, strict=True)))
    Path("out.h5").unlink()
    return found


def refusal(command, *more):
    result = invoke(command, *more)
    assert result.exit_code == 2, result.output
    assert not list(Path().glob("*out.h5*"))
    return result.stderr
