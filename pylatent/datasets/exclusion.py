"""The globs of `exclude`."""

import fnmatch
import os
import re
from collections.abc import Iterable

from ..errors import PylatentError

Globs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Exclusion:
    """Tells whether a relative path is excluded. A folder's path ends in a slash.

    A glob without a slash matches a name at any depth, and one with a slash the whole path. `*`
    also matches slashes. What matches a folder matches all that is in it.
    """

    def __init__(self, globs: Globs = ()) -> None:
        globs = [globs] if isinstance(globs, str | os.PathLike) else globs
        self.globs = sorted({os.fspath(glob) for glob in globs})
        patterns = [_pattern(glob) for glob in self.globs]
        self._match = re.compile("|".join(patterns) or "(?!)").match

    def __call__(self, path: str) -> bool:
        return bool(self.globs) and self._match(path) is not None


def _pattern(glob: str) -> str:
    body = glob.removeprefix("./").removeprefix("**/").removesuffix("/")
    if not body or body.startswith(("/", "~/", "../")):
        raise PylatentError(
            f"exclude is {glob!r}. Give a glob on paths relative to the source, such as '*.tmp'."
        )
    anywhere = glob.startswith("**/") or "/" not in glob.removesuffix("/")
    # As written too, so that a name with brackets can be copied from a message.
    forms = {body, body.replace("/**/", "/"), body.replace("[", "[[]")}
    whole = (fnmatch.translate(form + tail) for form in sorted(forms) for tail in ("", "/*"))
    return f"{'(?s:.*/)?' * anywhere}(?:{'|'.join(whole)})"
