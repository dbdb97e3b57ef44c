"""The commands that run a trained model."""

from dataclasses import replace

import click

from nnlm.api.requests.inference import EvaluateRequest, ExportRequest, GenerateRequest, PredictRequest
from nnlm.cli.flags import Shell, command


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


@command(ExportRequest, checkpoint=True)
def export(request: ExportRequest, shell: Shell) -> None:
    from nnlm.api.model import load_quietly

    load_quietly(shell.checkpoint).export(**vars(request))
