"""The `pylatent` command."""

import sys

import typer

from ..common.messages import printable
from ..errors import PylatentError, cause
from .export import export
from .extract import extract
from .info import info
from .interrupts import exit_on_interrupt, unwind_on_interrupt
from .onnx import onnx
from .show import show
from .train import train
from .verify import verify

app = typer.Typer(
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
    except PylatentError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(printable(f"error: {where}{cause(error)}. Fix that and run the command again."))
