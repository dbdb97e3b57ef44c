"""`nnlm schema`."""

import json

import click


@click.command()
def schema() -> None:
    """Print the config's JSON Schema, with which an editor completes and checks keys.

    \b
    Example:
      nnlm schema > nnlm.schema.json
    """
    from nnlm.config.json_schema import config_schema

    click.echo(json.dumps(config_schema(), indent=2))
