"""The `pylatent` command.

Each command imports the library only when it runs, so that help needs no torch or NumPy.
"""

from typing import Any

from .interrupts import quiet_interrupts


def main() -> None:
    """Run the command that the program's arguments name, and exit."""
    with quiet_interrupts():
        from .commands import app

        app(prog_name="pylatent")


def __getattr__(name: str) -> Any:
    """Give the Typer `app`, which is imported late so that Ctrl-C is quiet during that too."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .commands import app

    return app
