"""Text for people: safe to print whatever file names it holds, and worded for its reader.

Messages name an option as Python has it, in backticks: `prune=True`, `split='val'` or `out`. While
a command runs, `say` and the loggers write those as flags.
"""

import ast
import logging
import re
import shlex
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager

from ..errors import printable

# Only as a word of its own, so that backticks within a file's name are left alone.
_OPTION = re.compile(
    r"""(?<![^\s(]) `([a-z][a-z0-9_]*) (?: = ( (['"]) (?:\\.|(?!\3)[^\\])* \3 | [^`]+ ) )? `
        (?= [.,:;)]* (?:\s|$) )""",
    re.VERBOSE,
)

_flags: Container[str] = ()


def counted(number: int, noun: str) -> str:
    """Return the number with its noun: "1 row", "2,000 rows"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def with_flags(text: str, options: Container[str]) -> str:
    """Return a message with `options` written as command-line flags, quoted for a shell."""

    def flag(match: re.Match[str]) -> str:
        if match[1] not in options:
            return match[0]
        name, value = match[1].replace("_", "-"), match[2]
        if value in (None, "True", "False"):
            return "--" + "no-" * (value == "False") + name
        try:
            value = printable(shlex.quote(ast.literal_eval(value))) if match[3] else value
        except (SyntaxError, ValueError):
            return match[0]
        return f"--{name} {value}"

    return _OPTION.sub(flag, text)


@contextmanager
def options_as_flags(options: Container[str]) -> Iterator[None]:
    """Write `options` as flags in all that is said or logged within the block."""
    global _flags
    before, _flags = _flags, options
    try:
        yield
    finally:
        _flags = before


def say(*lines: object, err: bool = False) -> None:
    """Print each of `lines` safely, on standard output or standard error."""
    for line in lines:
        print(with_flags(printable(line), _flags), file=sys.stderr if err else None, flush=True)


def _reword(record: logging.LogRecord) -> bool:
    record.msg, record.args = with_flags(printable(record.getMessage()), _flags), None
    return True


log = logging.getLogger("pylatent")
notes_log = logging.getLogger("pylatent.notes")  # for what a summary says too
log.addFilter(_reword)
notes_log.addFilter(_reword)


@contextmanager
def notes_in_summary() -> Iterator[None]:
    """Log no notes, since the caller will print them."""
    notes_log.disabled = True
    try:
        yield
    finally:
        notes_log.disabled = False
