"""The Typer application, and what all its commands have in common."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from ..common.messages import options_as_flags, say, with_flags
from ..errors import PylatentError, cause, printable
from .export import export
from .extract import extract
from .info import info
from .onnx import onnx
from .show import show
from .train import train
from .verify import verify


def _plain_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # Typer would show <bool>, as if the flag took a value
            if parameter.name == "help":
                parameter.default = False  # to check a None, Typer takes 0.2 s to import pydantic
    return parameters


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_flags(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name != "info" or len(args) != 1 or args[0].startswith("-"):
            return super().parse_args(ctx, args)
        # `info STORE` has nothing to validate, and would spend a third of its time on pydantic.
        ctx.params = {parameter.name: None for parameter in self.params} | {"path": args[0]}
        return []


class _Commands(TyperGroup):
    """Runs a command with options named as flags, and turns its error into one message."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_flags(super().get_params(ctx))

    def invoke(self, ctx: Any) -> Any:
        # Those of all commands, since the advice of one may be to run another.
        parameters = (p for command in self.commands.values() for p in command.params)
        options = {p.name for p in parameters if isinstance(p, TyperOption)}
        try:
            with options_as_flags(options):
                return super().invoke(ctx)
        except PylatentError as error:
            sys.exit(f"error: {with_flags(str(error), options)}")
        except BrokenPipeError:  # as from `| head`, which Typer ends quietly
            raise
        except OSError as error:
            problem = f"{error.filename}: {cause(error)}" if error.filename else cause(error)
            sys.exit(f"error: {printable(problem)}. Fix that and run the command again.")


def _print_version(asked: bool) -> None:
    if asked:
        from .. import __version__

        say(f"pylatent {__version__}")
        raise typer.Exit


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in extract, verify, export, info, show, train, onnx:
    app.command(cls=_Command)(_command)


@app.callback()
def _pylatent(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Show the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Turn image collections into latents."""
