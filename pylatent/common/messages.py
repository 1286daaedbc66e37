"""Text for people: safe to print, whatever the file names in it."""

import logging
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager

# Control characters, line separators, overrides of the writing direction, and bytes not in UTF-8.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Return `text` as one line, with whatever a terminal would act on written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _escape(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


log = logging.getLogger("pylatent")
notes_log = logging.getLogger("pylatent.notes")  # for what a summary says too
log.addFilter(_escape)
notes_log.addFilter(_escape)


@contextmanager
def notes_in_summary() -> Iterator[None]:
    """Log no notes, since the caller will print them."""
    notes_log.disabled = True
    try:
        yield
    finally:
        notes_log.disabled = False


# Messages name an option as Python has it, in backticks: `prune=True`, `split='val'` or `out`.
_OPTION = re.compile(r"`([a-z_]+)(?:=(?:'([^`]*)'|([^`]*)))?`")


def with_flags(text: str, options: Container[str]) -> str:
    """Return a message with `options` written as command-line flags."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1], match[2] or match[3]
        if name not in options:
            return match[0]
        return "--" + name.replace("_", "-") + ("" if value in (None, "True") else f" {value}")

    return _OPTION.sub(flag, text)
