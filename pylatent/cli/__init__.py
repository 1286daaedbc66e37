"""The `pylatent` command."""

import sys
from typing import Any

import typer
from typer.core import TyperGroup, TyperOption

from ..common.messages import options_as_flags, printable, with_flags
from ..errors import PylatentError, cause
from .export import export
from .extract import extract
from .info import info
from .interrupts import exit_on_interrupt, unwind_on_interrupt
from .onnx import onnx
from .show import show
from .train import train
from .verify import verify


class _Commands(TyperGroup):
    """Runs a command with options named as flags, and turns a PylatentError into its message."""

    def invoke(self, ctx: Any) -> Any:
        # Those of all commands, since one's advice may be to run another.
        parameters = (p for command in self.commands.values() for p in command.params)
        options = {p.name for p in parameters if isinstance(p, TyperOption)}
        try:
            with options_as_flags(options):
                return super().invoke(ctx)
        except PylatentError as error:
            sys.exit(f"error: {with_flags(str(error), options)}")


app = typer.Typer(
    cls=_Commands,
    help="Turn image collections into latents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(extract)
app.command()(verify)
app.command()(export)
app.command()(info)
app.command()(show)
app.command()(train)
app.command()(onnx)


def main() -> None:
    exit_on_interrupt()
    try:
        with unwind_on_interrupt():
            app(prog_name="pylatent")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(printable(f"error: {where}{cause(error)}. Fix that and run the command again."))
