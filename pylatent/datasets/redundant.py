"""Finding the archives that add nothing to a source: unpacked ones, copies, and those of notes."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO

from .. import accounting
from . import archives, kinds
from .archives import Member
from .files import Listing, is_in_litter, name_of
from .numbered import is_shard
from .packed import have_same_bytes, open_unpacked, unpack_alike

# Comparing every byte of a larger archive would take minutes each time the source is opened. There,
# files whose size follows from their content are the same if their names and sizes are.
MAX_COMPARED_BYTES = 1 << 30
_SIZED_BY_CONTENT = (".jpg", ".jpeg", ".png", ".webp", *archives.SUFFIXES)
_PARTLY_UNPACKED = (
    "{} is unpacked only in part, so some images are read both from it and as files. Finish "
    "unpacking it, or leave one of the two out with --exclude."
)


def triage(listing: Listing, paths: list[str], has_loose_data: bool) -> dict[str, str]:
    """Return the archives that hold no new image, each with the reason or the kind of its data."""
    found = dict.fromkeys(_copies(listing.root, paths), accounting.COPY)
    # There may be too many shards to open them all, and by themselves they cannot be unpacked.
    doubtful = [p for p in paths if p not in found and (has_loose_data or not is_shard(p))]
    files = _Files(listing) if doubtful else None
    for path in doubtful:
        if files and (reason := _without_new_images(path, files)):
            found[path] = reason
    return found


def _copies(root: Path, paths: list[str]) -> Iterable[str]:
    """Yield the archives that are there twice, as `a.tar` and `a.tar.gz`. The plain one is kept."""
    kept: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: not path.lower().endswith(".tar")):
        other = kept.setdefault(archives.without_suffix(path), path)
        if other != path and unpack_alike(root / other, root / path):
            yield path


class _Files:
    """The source's files, by name."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._by_name: dict[str, list[str]] = {}
        self._by_size: dict[str, dict[int, list[Path]]] = {}
        for path in listing.paths:
            self._by_name.setdefault(name_of(path), []).append(path)

    def like(self, member: Member) -> list[Path]:
        """Return those of a member's name and size. Unpacking scripts often move them elsewhere."""
        name = name_of(member.path)
        paths = self._by_name.get(name, [])
        sizes = self._by_size.get(name)
        if sizes is None:
            sizes = {}
            for file in filter(Path.is_file, map(self.listing.root.joinpath, paths)):
                sizes.setdefault(file.stat().st_size, []).append(file)
            if len(paths) > 1:
                self._by_size[name] = sizes
        return sizes.get(member.location.size, [])


def _without_new_images(path: str, files: _Files) -> str | None:
    listing, file = files.listing, files.listing.root / path
    matched = set[Path]()  # a file stands for one member, even if others have the same bytes

    def is_left_out(member: Member) -> bool:
        hidden = is_in_litter(member.path)
        return hidden or listing.excludes(f"{path}/{member.path}")

    def is_unpacked(member: Member, stream: IO[bytes]) -> bool:
        others = [other for other in files.like(member) if other not in matched and other != file]
        others.sort(key=lambda other: not other.as_posix().endswith(member.path))
        is_trusted = is_huge and member.path.lower().endswith(_SIZED_BY_CONTENT)
        for other in others if not member.problem else ():
            if is_trusted or _is_same(other, archives.open_member(stream, member.location)):
                matched.add(other)
                return True
        return False

    def enters(member: Member, stream: IO[bytes]) -> bool:
        return not (is_left_out(member) or is_unpacked(member, stream))

    other_data = None
    try:
        if not file.is_file():  # opening a pipe would hang
            return None
        is_huge = file.stat().st_size > MAX_COMPARED_BYTES
        with open_unpacked(file) as opened:
            for member, stream in archives.walk(opened, enters):
                kind = None if is_left_out(member) else kinds.kind_of_member(member, stream)
                if kind == kinds.ARCHIVE and member.problem:
                    return None
                if kind in (kinds.IMAGE, *kinds.DATA) and not is_unpacked(member, stream):
                    if kind == kinds.IMAGE:
                        listing.notes.extend([_PARTLY_UNPACKED.format(path)] if matched else [])
                        return None
                    other_data = kind
    except Exception:  # a damaged one fails by name when it is read
        return None
    return other_data or (accounting.UNPACKED if matched else accounting.NO_IMAGES)


def _is_same(file: Path, member: IO[bytes]) -> bool:
    with file.open("rb") as opened:
        return have_same_bytes(opened, member)
