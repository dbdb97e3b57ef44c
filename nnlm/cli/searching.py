"""The commands that score sentences or search for words."""

import sys
from dataclasses import replace
from pathlib import Path

import nnlm
from nnlm.cli.flags import Shell, command
from nnlm.errors import InputError
from nnlm.outputs import STDOUT, is_stdout
from nnlm.requests.base import Name
from nnlm.requests.searching import AlignRequest, DecodeRequest, RescoreRequest, ScoreRequest


def _is_stdout(output: Name | None) -> bool:
    from nnlm.formats.ark import parse_destination

    return output is not None and is_stdout(parse_destination(Path(output)).path)


@command(ScoreRequest, checkpoint=True, device=True)
def score(request: ScoreRequest, shell: Shell) -> None:
    for key, scores in shell.load().score_file(**vars(request)):
        fields = [*([key] if key else []), *(f"{each:.6f}" for each in scores)]
        sys.stdout.buffer.write(" ".join(fields).encode() + b"\n")
        sys.stdout.buffer.flush()  # a program at the other end of a pipe may wait for each answer


@command(RescoreRequest, checkpoint=True, device=True, as_json=True)
def rescore(request: RescoreRequest, shell: Shell) -> None:
    prints_best, prints_lattices = _is_stdout(request.output), _is_stdout(request.write_lattices)
    if prints_lattices and (shell.as_json or prints_best):
        raise InputError(
            "standard output can take only the lattices; leave out --json, and give --output a file"
        )
    report = shell.load().rescore(**vars(replace(request, output=None) if prints_best else request))
    prints_best |= request.output is None and report.words is None and not prints_lattices
    if prints_best and not shell.as_json:
        sys.stdout.buffer.write(report.best_lines())
    shell.show(report, prints_best or prints_lattices, **({"best": report.best} if prints_best else {}))


@command(DecodeRequest, as_json=True)
def decode(request: DecodeRequest, shell: Shell) -> None:
    prints_times = _is_stdout(request.ctm)
    if prints_times and shell.as_json:
        raise InputError("--json and --ctm would both write to standard output; give --ctm a file")
    prints_best = _is_stdout(request.output) if request.output else not (request.ref or prints_times)
    if prints_best:
        request = replace(request, output=None if shell.as_json else STDOUT)
    report = nnlm.decode(**vars(request))
    shell.show(report, prints_best or prints_times, **({"best": report.best} if prints_best else {}))


@command(AlignRequest, checkpoint=True, device=True)
def align(request: AlignRequest, shell: Shell) -> None:
    shell.load().write_word_times(**vars(request))
