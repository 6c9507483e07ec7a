"""The command line: options in, rich output out. Commands import what they need when they run."""

import click

from autotune import __version__
from autotune.cli import cache, check, inventory, plan, run, sizing, speculator
from autotune.cli.options import verbose_option


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="autotune")
@verbose_option
def main(verbose: bool) -> None:
    """Find the largest batch that fits from XLA's own memory plan, keep the executable, and run with it."""


for _command in (
    sizing.estimate,
    sizing.measure,
    sizing.sweep,
    plan.plan,
    sizing.verify,
    run.run,
    run.export,
    check.check,
    cache.cache,
    inventory.devices,
    inventory.models,
    speculator.traces,
    speculator.speculator,
):
    main.add_command(_command)
