"""Finding the archives that add no image: those already unpacked, copies, and those with none."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO

import xxhash

from ...common import accounting
from ...common.messages import counted
from ...images.signatures import HEAD_BYTES
from ...io import archives
from ...io.archives import Member
from ...io.compression import decompressed, same_content
from ...io.concurrency import concurrently
from ...io.files import content_hash
from ...io.remote import AnyPath, RemotePath, peek
from ...io.spool import FILES_AHEAD
from . import kinds
from .files import Listing, folder_of, group_paths, is_hidden_member, join_path, name_of
from .numbered import has_shard_name, is_shard

# Comparing every byte of a larger archive would take minutes each time the source is opened. There,
# files whose size follows from their content are the same if their names and sizes are.
MAX_COMPARED_BYTES = 1 << 30
_SIZED_BY_CONTENT = (".jpg", ".jpeg", ".png", ".webp", *archives.SUFFIXES)
# An archive is taken not to be unpacked if none of its first images is.
_FIRST_IMAGES = 256


def mark_redundant_archives(listing: Listing, paths: list[str], loose_files: int) -> None:
    """Record in `listing` which archives add no image, and what is unpacked of the others."""
    listing.mark_ignored(accounting.COPY, list(_find_copies(listing, paths)))
    # There may be too many shards to open them all, and by themselves they cannot be unpacked.
    distinct = (path for path in paths if path not in listing.reasons)
    candidates = [path for path in distinct if loose_files or not has_shard_name(path)]
    if not candidates:
        return
    files = _FileIndex(listing)

    def compare(path: str) -> _Comparison | None:
        comparison = _Comparison(path, listing, files)
        try:
            comparison.run(min(loose_files, _FIRST_IMAGES), is_shard(path, len(paths)))
        except Exception:  # a damaged one fails by name when it is read
            return None
        return comparison

    is_remote = isinstance(listing.root, RemotePath)
    comparisons = (
        concurrently(compare, candidates, FILES_AHEAD) if is_remote else map(compare, candidates)
    )
    for path, comparison in zip(candidates, comparisons, strict=True):
        if comparison is None:
            continue
        if not comparison.has_new_images:
            reason = accounting.UNPACKED if comparison.matched else accounting.NO_IMAGES
            listing.mark_ignored(comparison.other_data or reason, [path])
        elif members := comparison.in_place:
            listing.unpacked_members[path] = frozenset(members)
            listing.notes.append(
                f"{path} is unpacked in part. Reading takes {counted(len(members), 'file')} from "
                "beside it, and the rest from it. Exclude it if the rest is not wanted."
            )


def _find_copies(listing: Listing, paths: list[str]) -> Iterable[str]:
    """Yield each archive that repeats another, as `a.tar.gz` does `a.tar`, which is preferred."""
    kept: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: not path.lower().endswith(".tar")):
        if (other := kept.setdefault(archives.without_suffix(path), path)) == path:
            continue
        if same_content(listing.root / other, listing.root / path):
            yield path
        else:
            listing.notes.append(f"{other} and {path} differ, so neither is taken for a copy.")


class _FileIndex:
    """The source's files by name, size and content. Each is measured and hashed at most once."""

    def __init__(self, listing: Listing) -> None:
        self._root = listing.root
        self._by_name = group_paths(listing.paths, name_of)
        self._by_size: dict[str, dict[int, frozenset[str]]] = {}
        self._by_hash: dict[frozenset[str], dict[int, frozenset[str]]] = {}

    def with_size(self, name: str, size: int) -> frozenset[str]:
        if name not in self._by_size and name in self._by_name:
            paths = (path for path in self._by_name[name] if (self._root / path).is_file())
            self._by_size[name] = self._group(paths, lambda file: file.stat().st_size)
        return self._by_size.get(name, {}).get(size, frozenset())

    def with_hash(self, paths: frozenset[str], digest: int) -> frozenset[str]:
        if paths not in self._by_hash:
            self._by_hash[paths] = self._group(paths, content_hash)
        return self._by_hash[paths].get(digest, frozenset())

    def _group(
        self, paths: Iterable[str], key: Callable[[AnyPath], int]
    ) -> dict[int, frozenset[str]]:
        groups = group_paths(paths, lambda path: key(self._root / path))
        return {value: frozenset(group) for value, group in groups.items()}


class _Comparison:
    """One pass over an archive. No member is read twice, since seeking back inflates it again."""

    def __init__(self, path: str, listing: Listing, files: _FileIndex) -> None:
        self._path, self._listing, self._files = path, listing, files
        self._is_huge = self.has_new_images = False
        # For each group of equal files, wherever they were moved to: how many members match it.
        self.matched: Counter[frozenset[str]] = Counter()
        self.in_place: list[str] = []  # the members that are where unpacking would put them
        self.other_data: str | None = None

    def run(self, max_misses: int, is_shard: bool) -> None:
        """Compare the members. Stop after `max_misses` new images if none has matched."""
        file = self._listing.root / self._path
        if not file.is_file():  # opening a pipe would hang
            raise ValueError
        self._is_huge = file.stat().st_size > MAX_COMPARED_BYTES
        # Any other archive is about to be read whole, for its folders.
        with peek(file) if is_shard else file.open("rb") as packed, decompressed(packed) as opened:
            for run in archives.walk(opened, self._should_enter, most=1):
                kind = self._new_kind(run.member(0), run.stream)
                if kind in (kinds.IMAGE, kinds.ARCHIVE):
                    self.has_new_images, max_misses = True, max_misses - 1
                    if max_misses < 0 and not self.matched:
                        return
                elif kind in kinds.DATA:
                    self.other_data = kind

    def _should_enter(self, member: Member, stream: IO[bytes]) -> bool:
        return not self._is_ignored(member) and not self._match(member, stream)[0]

    def _is_ignored(self, member: Member) -> bool:
        excludes = self._listing.excludes
        return is_hidden_member(member.path) or excludes.member(self._path, member.path)

    def _new_kind(self, member: Member, stream: IO[bytes]) -> str | None:
        """Return a member's kind, unless the source has it already."""
        kind = kinds.kind_by_name(member.path)
        if member.is_folder or self._is_ignored(member) or kind == accounting.NOT_IMAGE:
            return None
        if kind == kinds.ARCHIVE:  # one that was not entered
            return kind if member.problem else None
        is_matched, head = self._match(member, stream)
        read = partial(archives.read_start, stream, member.location, HEAD_BYTES)
        return None if is_matched else kind or kinds.kind_by_head(lambda: head or read())

    def _match(self, member: Member, stream: IO[bytes]) -> tuple[bool, bytes | None]:
        """Return whether a member is already unpacked, and its first bytes if it had to be read."""
        name, size, head = name_of(member.path), member.location.size, None
        same = frozenset[str]() if member.problem else self._files.with_size(name, size)
        if same and not (self._is_huge and name.lower().endswith(_SIZED_BY_CONTENT)):
            opened = archives.open_member(stream, member.location)
            digest = xxhash.xxh3_64(head := opened.read(HEAD_BYTES))
            while block := opened.read(1 << 20):
                digest.update(block)
            same = self._files.with_hash(same, int.from_bytes(digest.digest(), signed=True))
        # A file stands for one member, even if others have the same bytes.
        if self.matched[same] >= len(same):
            return False, head
        self.matched[same] += 1
        folders = folder_of(self._path), archives.without_suffix(self._path)
        if any(join_path(folder, member.path) in same for folder in folders):
            self.in_place.append(member.path)
        return True, head
