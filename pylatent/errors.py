"""The error for bad files and folders, and text that is safe to print in one."""

import importlib
import re
from typing import Any

# Control characters, line separators, overrides of the writing direction, and bytes not in UTF-8.
_UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Return `text` as one line, with whatever a terminal would act on written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


class PylatentError(ValueError):
    """A problem that the user can fix. Each line names a file, the cause and the remedy."""

    def __str__(self) -> str:
        return "\n".join(map(printable, self.args))


class Ambiguous(PylatentError):
    """The error for a valid file that can be read in several ways, until an option says which."""


def cause(error: BaseException) -> str:
    """Return another library's error, short enough to quote inside one line."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return " ".join(text.split())[:200] or type(error).__name__


def is_from_system(error: BaseException | None) -> bool:
    """Tell whether the operating system failed to give a file, rather than the file being bad."""
    return isinstance(error, OSError) and error.errno is not None


def failed(failures: dict[str, str], outcome: str = "") -> PylatentError:
    """Return one error for several inputs' messages, with `outcome` after the last."""
    lines = list(failures.values())[:10]
    if len(failures) > len(lines):
        lines.append(f"{len(failures) - len(lines):,} more inputs failed too.")
    return PylatentError(*lines[:-1], lines[-1] + outcome)


def import_extra(module: str, extra: str) -> Any:
    """Import a module that only an extra installs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise PylatentError(
            f"{error.name} is not installed. In pylatent's folder, run: pip install '.[{extra}]'"
        ) from error
