"""Run the code blocks of a Markdown page in order, as a reader who follows the page would."""

import contextlib
import io
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

import pytest
from helpers import ROOT

from pylatent.cli import main

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
SET_UP_COMMANDS = ("pip", "make", "source")


@dataclass
class Result:
    """The variables of a page's Python, and the exit status and output of each of its commands."""

    variables: dict[str, Any] = field(default_factory=dict)
    statuses: list[int] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


def run_page(page, replace=None):
    """Run a page in the current folder, after making the replacements in its text.

    A `text` block must show the output of the last command before it.
    """
    text = (ROOT / page).read_text("utf-8")
    for old, new in (replace or {}).items():
        assert old in text
        text = text.replace(old, new)
    result = Result()
    for language, code in CODE_BLOCK.findall(text):
        if language == "python":
            exec(compile(code, page, "exec"), result.variables)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                _run_command(shlex.split(line, comments=True), result)
        else:
            assert_shows(code, result.outputs[-1])
    return result


def assert_shows(shown, output):
    """Each line that is shown must be in the output, in that order. `...` stands for any text."""
    lines = iter(output.splitlines())
    for line in shown.splitlines():
        if line == "...":
            continue
        pattern = ".*".join(map(re.escape, line.split("...")))
        found = any(re.fullmatch(pattern, printed) for printed in lines)
        assert found, f"The page shows {line!r}, but the command printed:\n{output}"


def _run_command(words, result):
    if not words or words[0] in SET_UP_COMMANDS:
        return
    if words[0] != "pylatent":
        subprocess.run(words, check=True)
        return
    # In this process, since a new one would spend seconds importing torch.
    output, status = io.StringIO(), None
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        patch.setattr(sys, "argv", ["pytest", *words[1:]])  # under its own name it takes Ctrl-C
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):
        output.write(status)
        status = 1
    result.statuses.append(status or 0)
    result.outputs.append(output.getvalue())
