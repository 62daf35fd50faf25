"""This package is the `floodmark` command. Each subcommand is the function `command` in the module of its name."""

from typing import Annotated

import typer

from engine._cli import doctor, join, run, sample, state, tune
from engine._cli.flags import with_flag_groups
from engine._cli.terminal import Commands, with_clean_exits
from engine._version import VERSION

app = typer.Typer(
    help="Replay an event log through watermarks and event-time windows.",
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"floodmark {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    pass


for _module in (run, join, tune, doctor, state, sample):
    app.command(_module.__name__.rpartition(".")[2])(with_clean_exits(with_flag_groups(_module.command)))


def main() -> None:
    app(prog_name="floodmark")
