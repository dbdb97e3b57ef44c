"""The commands that run a trained model."""

from dataclasses import replace
from pathlib import Path

import click

from nnlm.cli.flags import Shell, command
from nnlm.errors import InputError
from nnlm.outputs import STDOUT, is_stdout
from nnlm.report import Report
from nnlm.requests.inference import (
    DetectRequest,
    EvaluateRequest,
    ExportRequest,
    GenerateRequest,
    PredictRequest,
)


@command(EvaluateRequest, checkpoint=True, device=True, as_json=True)
def eval_(request: EvaluateRequest, shell: Shell) -> None:
    request = replace(request, data=request.data or None)  # in Python, an empty list is a mistake
    shell.show(shell.load().evaluate(**vars(request)))


@command(PredictRequest, checkpoint=True, device=True)
def predict(request: PredictRequest, shell: Shell) -> None:
    shell.load().write_predictions(**vars(request))


@command(GenerateRequest, checkpoint=True, device=True, defaults={"count": 10})
def generate(request: GenerateRequest, shell: Shell) -> None:
    for sentence in shell.load().generate(**vars(request)):
        click.echo(sentence.encode())


@command(DetectRequest, checkpoint=True, device=True, as_json=True, defaults={"output": STDOUT})
def detect(request: DetectRequest, shell: Shell) -> None:
    from nnlm.detection.report import DetectionInterrupted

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
    except DetectionInterrupted as interrupted:
        show(interrupted.report)
        raise


@command(ExportRequest, checkpoint=True)
def export(request: ExportRequest, shell: Shell) -> None:
    from nnlm.api.model import load_quietly

    load_quietly(Path(shell.checkpoint)).export(**vars(request))
