"""The `nnlm` command. Each of its verbs calls the Python API, and prints what that returns.

A verb imports what it needs only when it runs, so that --help is instant.
"""

import json
import sys
from dataclasses import MISSING, replace
from pathlib import Path

import click

import nnlm
from nnlm.cli.flags import Shell, command
from nnlm.cli.process import Commands
from nnlm.errors import InputError
from nnlm.outputs import STDOUT, is_stdout
from nnlm.report import Report
from nnlm.requests import inference, preparing, searching, training
from nnlm.requests.base import Name
from nnlm.signals import ending_at_once

_MODEL = ["checkpoint", "device", "threads"]
_JSON = ["as_json"]


@click.group("nnlm", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nnlm")
def main() -> None:
    """Train and use FSMN, recurrent and NCE language and speech models.

    \b
    Example:
      nnlm init demo && nnlm train demo/config.yaml && nnlm eval demo/run

    \b
    Completion in bash (or likewise zsh):
      eval "$(_NNLM_COMPLETE=bash_source nnlm)"
    """


@command(main, ["as_json"])
def init(request: preparing.InitRequest, shell: Shell) -> None:
    shell.show(nnlm.init(**vars(request)))


@main.group()
def prepare() -> None:
    """Build an HDF5 corpus, in bounded memory."""


@command(prepare, inputs=MISSING)
def text(request: preparing.PrepareTextRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_text(**vars(request)))


@command(prepare)
def table(request: preparing.PrepareTableRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_table(**vars(request)))


@command(prepare)
def audio(request: preparing.PrepareAudioRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_audio(**vars(request)))


@command(prepare)
def kaldi(request: preparing.PrepareKaldiRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_kaldi(**vars(request)))


@command(main, _JSON, inputs=MISSING)
def ngram(request: preparing.NgramRequest, shell: Shell) -> None:
    to_stdout = is_stdout(Path(request.output))
    if to_stdout and shell.as_json:
        raise InputError("the model and --json would both go to standard output; give -o FILE")
    shell.show(nnlm.ngram(**vars(request)), stdout_is_taken=to_stdout)


@command(main)
def train(request: training.TrainRequest, shell: Shell) -> None:
    with ending_at_once(outlive_terminal=True):
        report = nnlm.run_training(**vars(replace(request, profile=request.profile and click.echo)))
    if report.test and report.rank == 0:
        shell.show(report)


@command(main, _JSON)
def info(request: training.InfoRequest, shell: Shell) -> None:
    shell.show(nnlm.info(**vars(request)))


@command(main, output=MISSING)
def plot(request: training.PlotRequest, _: Shell) -> None:
    nnlm.plot(**vars(request))


@command(main)
def schema(_: training.SchemaRequest, __: Shell) -> None:
    click.echo(json.dumps(nnlm.schema(), indent=2))


@command(main, _MODEL + _JSON)
def eval_(request: inference.EvaluateRequest, shell: Shell) -> None:
    request = replace(request, data=request.data or None)  # in Python, an empty list is a mistake
    shell.show(shell.load().evaluate(**vars(request)))


@command(main, _MODEL)
def predict(request: inference.PredictRequest, shell: Shell) -> None:
    shell.load().write_predictions(**vars(request))


@command(main, _MODEL, count=10)
def generate(request: inference.GenerateRequest, shell: Shell) -> None:
    for sentence in shell.load().generate(**vars(request)):
        click.echo(sentence.encode())


@command(main, _MODEL + _JSON, output=STDOUT)
def detect(request: inference.DetectRequest, shell: Shell) -> None:
    to_stdout = is_stdout(Path(request.output or STDOUT))
    if to_stdout and shell.as_json:
        if request.format:
            raise InputError(
                f"--format {request.format} and --json would both go to standard output; give -o FILE"
            )
        request = replace(request, output=None)
    if request.sample_rate:  # live audio always runs on one thread, and the log should say so
        shell = replace(shell, threads=1)

    def show(report: Report) -> None:
        if shell.as_json or not to_stdout or request.references or request.labels:
            shell.show(report, stdout_is_taken=to_stdout)

    try:
        show(shell.load().detect(**vars(request)))
    except nnlm.DetectionInterrupted as interrupted:
        show(interrupted.report)
        raise


@command(main, ["checkpoint"])
def export(request: inference.ExportRequest, shell: Shell) -> None:
    from nnlm.api.model import load_quietly

    load_quietly(Path(shell.checkpoint)).export(**vars(request))


def _is_stdout(output: Name | None) -> bool:
    from nnlm.formats.ark import parse_destination

    return output is not None and is_stdout(parse_destination(Path(output)).path)


@command(main, _MODEL + _JSON)
def score(request: searching.ScoreRequest, shell: Shell) -> None:
    for key, scores in shell.load().score_file(**vars(request)):
        if shell.as_json:
            line = json.dumps({"key": key, "scores": scores})
        else:
            line = " ".join([*([key] if key else []), *(f"{each:.6f}" for each in scores)])
        sys.stdout.buffer.write(line.encode() + b"\n")
        sys.stdout.buffer.flush()  # a program at the other end of a pipe may wait for each answer


@command(main, _MODEL + _JSON, checkpoint=None)
def rescore(request: searching.RescoreRequest, shell: Shell) -> None:
    prints_best = _is_stdout(request.output)
    prints_all = _is_stdout(request.write_lattices) or _is_stdout(request.nbest)
    if prints_all and (shell.as_json or prints_best):
        raise InputError(
            f"standard output can take only the {'lists' if request.nbest else 'lattices'}; "
            "leave out --json, and give --output a file"
        )
    options = vars(replace(request, output=None) if prints_best else request)
    report = shell.load().rescore(**options) if shell.checkpoint else nnlm.rescore(**options)
    prints_best |= request.output is None and report.words is None and not prints_all
    if prints_best and not shell.as_json:
        sys.stdout.buffer.write(report.best_lines())
    shell.show(report, prints_best or prints_all, **({"best": report.best} if prints_best else {}))


@command(main, _JSON)
def decode(request: searching.DecodeRequest, shell: Shell) -> None:
    prints_times = _is_stdout(request.ctm)
    if prints_times and shell.as_json:
        raise InputError("--json and --ctm would both write to standard output; give --ctm a file")
    prints_best = _is_stdout(request.output) if request.output else not (request.ref or prints_times)
    if prints_best:
        request = replace(request, output=None if shell.as_json else STDOUT)
    report = nnlm.decode(**vars(request))
    shell.show(report, prints_best or prints_times, **({"best": report.best} if prints_best else {}))


@command(main)
def align(request: searching.AlignRequest, _: Shell) -> None:
    nnlm.write_word_times(**vars(request))
