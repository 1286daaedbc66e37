"""The commands of `python -m benchmarks.endurance`."""

import typer

from .costs import buckets, files, memory, opening, video
from .faults.suite import faults
from .kills import kills
from .remote_rate import remote_rate

app = typer.Typer(help="What a long job relies on.", no_args_is_help=True, add_completion=False)
for command in faults, kills, remote_rate, memory, video, buckets, files, opening:
    app.command()(command)
app()
