"""The commands that run a trained model."""

import click

from nnlm.api.requests.inference import ExportRequest, GenerateRequest
from nnlm.cli.flags import Shell, command


@command(GenerateRequest, checkpoint=True, device=True, defaults={"count": 10})
def generate(request: GenerateRequest, shell: Shell) -> None:
    for sentence in shell.load().generate(**vars(request)):
        click.echo(sentence.encode())


@command(ExportRequest, checkpoint=True)
def export(request: ExportRequest, shell: Shell) -> None:
    from nnlm.api.model import load_quietly

    load_quietly(shell.checkpoint).export(**vars(request))
