import re

import pytest
import typer
from typer.testing import CliRunner

import pylatent
from pylatent.cli import app
from pylatent.common.episodes import ACTION_ORDERS
from pylatent.datasets.downloads import DOWNLOADS
from pylatent.datasets.formats.dsprites import SUBSETS
from pylatent.extraction.options.settings import STORE_DTYPES
from pylatent.images.fit import CHANNEL_ORDERS, FILTERS, FITS
from pylatent.models.inference.precision import PRECISIONS
from pylatent.store.exporting import FORMATS
from pylatent.training.setup import trainable_architectures

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize(
    ("command", "option", "table"),
    [
        ("extract", "action_order", ACTION_ORDERS),
        ("extract", "channel_order", CHANNEL_ORDERS),
        ("extract", "download", DOWNLOADS),
        ("extract", "fit", FITS),
        ("extract", "precision", PRECISIONS),
        ("extract", "resize", FILTERS),
        ("extract", "store_dtype", STORE_DTYPES),
        ("extract", "subset", SUBSETS),
        ("export", "to", FORMATS),
        ("train", "arch", trainable_architectures()),
    ],
)
def test_help_lists_the_choices_that_the_library_has(command, option, table):
    (text,) = [p.help for p in COMMANDS[command].params if p.name == option]
    assert text.endswith(f": {', '.join(table)}.")


def test_a_wrong_formats_error_lists_the_names_that_help_leaves_out(tmp_path):
    (tmp_path / "a.png").touch()
    result = CliRunner().invoke(app, ["info", str(tmp_path), "--format", "wrong"])
    assert result.exit_code == 1
    assert "webdataset" in result.output


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_shows_no_flag_as_taking_a_value(command):
    result = CliRunner().invoke(app, f"{command} -h")
    assert (result.exit_code, "Usage" in result.output) == (0, True)
    assert not re.search("<(bool|int|float)>|BOOL", result.output)


def test_version():
    assert CliRunner().invoke(app, "--version").output == f"pylatent {pylatent.__version__}\n"
