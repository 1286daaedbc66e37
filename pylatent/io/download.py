"""Downloading a file and verifying its hash."""

import hashlib
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from ..common.progress import progress_bar
from ..errors import PylatentError, cause
from .atomic import open_atomic

_TIMEOUT_SECONDS = 60


def fetch(url: str, file: Path, algorithm: str, digest: str) -> None:
    """Download `url` to `file`. Keep it only if hashlib's `algorithm` gives the hex `digest`."""
    file.parent.mkdir(parents=True, exist_ok=True)
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    with open_atomic(file) as opened:
        for block in _blocks(url, file):
            hasher.update(block)
            opened.write(block)
        if hasher.hexdigest() != digest:
            raise PylatentError(
                f"{url}: has the {algorithm} hash {hasher.hexdigest()}, not {digest}, so it was "
                "not kept. Try again, or get the file from another address."
            )


def _blocks(url: str, file: Path) -> Iterator[bytes]:
    try:
        with (
            urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            progress_bar(file.name[:40], getattr(response, "length", None), "bytes") as advance,
        ):
            while block := response.read(1 << 18):
                advance(len(block))
                yield block
    except (OSError, HTTPException, ValueError) as error:
        raise PylatentError(
            f"{url}: cannot be downloaded ({cause(error)}). Try again, or save it as {file}."
        ) from error
