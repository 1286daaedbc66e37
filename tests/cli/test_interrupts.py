"""Ctrl-C ends the command quietly at any moment, and is left alone in other programs."""

import os
import signal
import sys
import textwrap
import tomllib

import pytest
from helpers import EXAMPLES, ROOT, output_of, run

from pylatent import cli, store

# Sends the process SIGINT, in the way given, when Python audits the event given.
SITE = """
import atexit, signal, sys

def plainly():
    signal.raise_signal(signal.SIGINT)

def as_another_error():
    try:
        plainly()
    except KeyboardInterrupt as error:
        raise ImportError("initialization failed") from error

def in_a_finalizer():
    type("Doomed", (), {{"__del__": lambda self: plainly()}})()

def at_exit():
    atexit.register(plainly)

signal.signal(signal.SIGINT, signal.{handler})
sys.addaudithook(
    lambda event, details: event == "{event}" and str(details[0]).endswith("{name}") and {way}()
)
"""


def interrupted(folder, command, event, name, way="plainly", handler="default_int_handler"):
    site = SITE.format(event=event, name=name, way=way, handler=handler)
    (folder / "sitecustomize.py").write_text(site)
    return run(sys.executable, *command, env=os.environ | {"PYTHONPATH": str(folder)})


@pytest.mark.parametrize("form", ["script", "module"])
@pytest.mark.parametrize("library", ["typer", "numpy", "torch.nn"])
def test_ctrl_c_while_a_library_is_imported(tmp_path, form, library):
    target = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["pylatent"]
    script = tmp_path / "pylatent"  # as pip writes it
    script.write_text("from {0} import {1}\n{1}()".format(*target.split(":")))
    command = [script] if form == "script" else ["-m", "pylatent"]
    result = interrupted(tmp_path, [*command, "info", "x"], "import", library)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


@pytest.mark.parametrize("way", ["plainly", "as_another_error", "in_a_finalizer", "at_exit"])
def test_ctrl_c_in_a_command(tmp_path, way):
    command = "-m", "pylatent", "info", EXAMPLES / "vae"
    result = interrupted(tmp_path, command, "open", "specs.json", way)
    assert (result.returncode, result.stderr) == (130, "")


def test_a_background_job_still_ignores_it(tmp_path):
    command = "-m", "pylatent", "info", EXAMPLES / "vae"
    assert interrupted(tmp_path, command, "import", "torch.nn", handler="SIG_IGN").returncode == 0


def test_a_program_that_imports_pylatent_keeps_its_keyboard_interrupt(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").touch()
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import pylatent
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("caught")
    """
    (tmp_path / "app/__init__.py").write_text(textwrap.dedent(code))
    assert output_of(sys.executable, "-m", "app", "pylatent", cwd=tmp_path) == "caught\n"


def test_main_escapes_an_os_errors_file_name_and_leaves_its_callers_handler(monkeypatch):
    def fail(_):
        raise OSError(13, "Permission denied", "a\n\x1b[2Jb")

    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(store, "open_store", fail)
    monkeypatch.setattr(sys, "argv", ["pylatent", "export", "a", "--to=npy", "--out=b"])
    with pytest.raises(SystemExit, match=r"error: a\\n\\x1b\[2Jb: Permission denied"):
        cli.main()
    assert signal.getsignal(signal.SIGINT) is handler
