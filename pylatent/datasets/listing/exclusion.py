"""Matching paths against the globs of the `exclude` option."""

import fnmatch
import os
import re
from collections.abc import Iterable

from ...errors import PylatentError

Globs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Exclusion:
    """A predicate: whether a relative path is excluded. A folder's path ends in a slash.

    A glob without a slash matches a name at any depth. One with a slash matches the whole path, and
    there `*` also matches slashes. A glob that matches a folder matches everything in it.
    """

    def __init__(self, globs: Globs = ()) -> None:
        globs = [globs] if isinstance(globs, str | os.PathLike) else globs
        self.globs = sorted({os.fspath(glob) for glob in globs})
        names, paths = ["(?!)"], ["(?!)"]
        for glob in self.globs:
            variants = _variants(glob)
            if "/" not in glob.removesuffix("/"):
                names += map(fnmatch.translate, variants)
            else:
                paths += (
                    fnmatch.translate(stem + tail) for stem in variants for tail in ("", "/*")
                )
        self._name, self._path = re.compile("|".join(names)), re.compile("|".join(paths))

    def __call__(self, path: str) -> bool:
        if not self.globs:
            return False
        names = path.removesuffix("/").split("/")
        return bool(self._path.match(path)) or any(map(self._name.match, names))

    def member(self, archive: str, path: str) -> bool:
        """Return whether a member is excluded, within its archive or where it would be unpacked."""
        if not self.globs:
            return False
        return self(f"{archive}/{path}") or self(archive[: archive.rfind("/") + 1] + path)


def _variants(glob: str) -> list[str]:
    body = glob.removeprefix("./").removesuffix("/")
    if not body or body.startswith(("/", "~/", "../")):
        raise PylatentError(
            f"`exclude={glob!r}`: must be a glob on paths relative to the source, such as '*.tmp'."
        )
    # `**/` may stand for no folder, and a name with brackets may be copied from a message.
    return sorted({body, re.sub(r"(^|/)\*\*/", r"\1", body), body.replace("[", "[[]")})
