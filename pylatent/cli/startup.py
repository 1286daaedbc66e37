"""The slow first step of most commands."""

import typer

from .interrupts import exit_on_interrupt


def load_torch() -> None:
    """Import torch, and show that it is under way, since it takes seconds."""
    from ..common.progress import status

    # A KeyboardInterrupt inside torch's import can be swallowed, or abort the process.
    with status("Loading PyTorch"), exit_on_interrupt():
        import torch  # noqa: F401


def start_long_job(context: typer.Context, quiet: bool) -> None:
    """Report progress, even without a terminal, until the command ends; and import torch."""
    from ..common.progress import reporting_progress

    context.with_resource(reporting_progress(quiet))
    load_torch()
