"""The commands that prepare data, train a model, and describe configs and runs."""

import json
from dataclasses import MISSING, replace

import click

import nnlm
from nnlm.cli.flags import Shell, command
from nnlm.requests.preparing import (
    InitRequest,
    PrepareAudioRequest,
    PrepareKaldiRequest,
    PrepareTableRequest,
    PrepareTextRequest,
)
from nnlm.requests.training import InfoRequest, PlotRequest, SchemaRequest, TrainRequest
from nnlm.signals import ending_at_once


@command(InitRequest)
def init(request: InitRequest, shell: Shell) -> None:
    shell.show(nnlm.init(**vars(request)))


@command(PrepareTextRequest, defaults={"inputs": MISSING})
def text(request: PrepareTextRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_text(**vars(request)))


@command(PrepareTableRequest)
def table(request: PrepareTableRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_table(**vars(request)))


@command(PrepareAudioRequest)
def audio(request: PrepareAudioRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_audio(**vars(request)))


@command(PrepareKaldiRequest)
def kaldi(request: PrepareKaldiRequest, shell: Shell) -> None:
    shell.show(nnlm.prepare_kaldi(**vars(request)))


prepare = click.Group("prepare", [text, table, audio, kaldi], help="Build an HDF5 corpus, in bounded memory.")


@command(TrainRequest)
def train(request: TrainRequest, shell: Shell) -> None:
    with ending_at_once(outlive_terminal=True):
        report = nnlm.run_training(**vars(replace(request, profile=request.profile and click.echo)))
    if report.test and report.rank == 0:
        shell.show(report)


@command(InfoRequest, as_json=True)
def info(request: InfoRequest, shell: Shell) -> None:
    shell.show(nnlm.info(**vars(request)))


@command(PlotRequest, defaults={"output": MISSING})
def plot(request: PlotRequest, _: Shell) -> None:
    nnlm.plot(**vars(request))


@command(SchemaRequest)
def schema(_: SchemaRequest, __: Shell) -> None:
    click.echo(json.dumps(nnlm.schema(), indent=2))
