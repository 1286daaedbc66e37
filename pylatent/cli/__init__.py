"""The `pylatent` command.

Each command imports the library only when it runs, so that help needs no torch or NumPy.
"""

import atexit
import gc

import lazy_loader

from .startup import quiet_interrupts

# The Typer `app` is imported late, so that Ctrl-C is quiet during that too.
__getattr__, *_ = lazy_loader.attach(__name__, submod_attrs={"commands": ["app"]})


def main() -> None:
    """Run the command that the program's arguments name, and exit."""
    atexit.register(gc.freeze)  # or Python spends half a second on freeing torch's modules
    with quiet_interrupts():
        from .commands import app

        app(prog_name="pylatent")
