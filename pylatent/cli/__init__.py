"""The `pylatent` command."""

import sys

import typer

from ..errors import PylatentError, cause
from .export import export
from .extract import extract
from .info import info

app = typer.Typer(
    help="Turn image collections into latents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(extract)
app.command()(export)
app.command()(info)


def main() -> None:
    try:
        app(prog_name="pylatent")
    except PylatentError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {where}{cause(error)}. Mend that and run the command again.")
