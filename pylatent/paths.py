"""Paths as users give them."""

import os
import re
from pathlib import Path

from .errors import PylatentError

# pathlib has often folded the two slashes into one already.
_URL = re.compile(r"((?:[a-z]+::)*[a-z][a-z0-9+.-]+):/+", re.IGNORECASE)


def local_path(name: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. A URL is an error, since it would pass for a folder."""
    text = os.fspath(name)
    if url := _URL.match(text):
        raise PylatentError(
            f"{url[1]}://{text[url.end() :]}: is a URL, and only local paths are supported. "
            "Use a local or mounted folder."
        )
    return Path(text).expanduser()
