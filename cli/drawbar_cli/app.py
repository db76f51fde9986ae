"""The command group. Commands load on demand, so that each pays only for its own imports."""

import importlib
import pkgutil

import click

from drawbar_cli import commands
from drawbar_cli.terminal import allow_any_character


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="drawbar")
def app() -> None:
    """Plan, run and look after Drawbar training jobs.

    Exit status: 0 done, 1 the answer is no, 2 bad input.
    """
    allow_any_character()
