"""Telling a store of latents within a source, whose files change with each run."""

import re
from collections.abc import Iterable

# docs/store.md describes these files.
_SHARD = r"[0-9a-f]{32}\.safetensors"
_OWN_FILE = re.compile(
    rf"(manifest|pending)\.json|(versions/[0-9]+/)?index\.safetensors|(shards|retired)/{_SHARD}"
    r"|(checks|reports)/[^/]+\.(json|safetensors)"
)


def are_a_stores(paths: Iterable[str]) -> bool:
    """Return whether a folder's files, by their paths in it, are a store's and nothing else."""
    has_shard = False
    for path in paths:
        if not _OWN_FILE.fullmatch(path):
            return False
        has_shard |= path.startswith("shards/")
    return has_shard
