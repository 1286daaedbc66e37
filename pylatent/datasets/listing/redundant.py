"""Finding what archives add to a source: nothing, if they are unpacked, copies, or only notes."""

from collections.abc import Iterable
from typing import IO

import xxhash

from ...common import accounting
from ...common.messages import counted
from ...images.signatures import HEAD_BYTES
from ...io import archives
from ...io.archives import Member
from ...io.compression import open_unpacked, unpack_alike
from ...io.files import content_hash
from . import kinds
from .files import Listing, folder_of, is_in_litter, joined, name_of
from .numbered import is_shard

# Comparing every byte of a larger archive would take minutes each time the source is opened. There,
# files whose size follows from their content are the same if their names and sizes are.
MAX_COMPARED_BYTES = 1 << 30
_SIZED_BY_CONTENT = (".jpg", ".jpeg", ".png", ".webp", *archives.SUFFIXES)
# An archive is taken not to be unpacked if none of its first images is.
_FIRST_IMAGES = 256


def triage(listing: Listing, paths: list[str], loose_files: int) -> None:
    """Tell the listing which archives hold no new image, and what is unpacked of the others."""
    listing.explain(accounting.COPY, list(_copies(listing, paths)))
    # There may be too many shards to open them all, and by themselves they cannot be unpacked.
    doubtful = [p for p in paths if p not in listing.reasons and (loose_files or not is_shard(p))]
    files = _Files(listing) if doubtful else None
    for path in doubtful:
        assert files
        comparison = _Comparison(path, files)
        try:
            comparison.run(min(loose_files, _FIRST_IMAGES))
        except Exception:  # a damaged one fails by name when it is read
            continue
        if not comparison.has_new_images:
            unpacked = accounting.UNPACKED if comparison.matched else accounting.NO_IMAGES
            listing.explain(comparison.other_data or unpacked, [path])
        elif members := comparison.in_place:
            listing.unpacked_members[path] = frozenset(members)
            listing.notes.append(
                f"{path} is unpacked in part. Reading takes {counted(len(members), 'file')} from "
                "beside it, and the rest from it. Exclude it if the rest is not wanted."
            )


def _copies(listing: Listing, paths: list[str]) -> Iterable[str]:
    """Yield the archives that are there twice, as `a.tar` and `a.tar.gz`. The plain one is kept."""
    kept: dict[str, str] = {}
    for path in sorted(paths, key=lambda path: not path.lower().endswith(".tar")):
        if (other := kept.setdefault(archives.without_suffix(path), path)) == path:
            continue
        if unpack_alike(listing.root / other, listing.root / path):
            yield path
        else:
            listing.notes.append(f"{other} and {path} differ, so neither is taken for a copy.")


class _Files:
    """The source's files, by name, size and content. Each is measured at most once."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._by_name: dict[str, list[str]] = {}
        self._by_size: dict[str, dict[int, dict[str, None]]] = {}
        self._by_hash: dict[tuple[str, int], dict[int, dict[str, None]]] = {}
        for path in listing.paths:
            self._by_name.setdefault(name_of(path), []).append(path)

    def of_size(self, name: str, size: int) -> dict[str, None]:
        if name not in self._by_size and name in self._by_name:
            sizes = self._by_size[name] = {}
            for path in self._by_name[name]:
                if (file := self.listing.root / path).is_file():
                    sizes.setdefault(file.stat().st_size, {})[path] = None
        return self._by_size.get(name, {}).get(size, {})

    def of_content(self, name: str, size: int, digest: int) -> dict[str, None]:
        if (name, size) not in self._by_hash:
            hashes = self._by_hash[name, size] = {}
            for path in self.of_size(name, size):
                hashes.setdefault(content_hash(self.listing.root / path), {})[path] = None
        return self._by_hash[name, size].get(digest, {})


class _Comparison:
    """One pass over an archive. No member is read twice, as going back inflates it again."""

    def __init__(self, path: str, files: _Files) -> None:
        self._path, self._files, self._listing = path, files, files.listing
        self._is_huge = False
        # How many members each group of equal files stands for, wherever those were moved to.
        self.matched: dict[int, int] = {}
        self.in_place: list[str] = []  # the members that lie where unpacking would put them
        self.has_new_images = False
        self.other_data: str | None = None

    def run(self, patience: int) -> None:
        """`patience` is the number of new images after which to stop, if none has been matched."""
        file = self._listing.root / self._path
        if not file.is_file():  # opening a pipe would hang
            raise ValueError
        self._is_huge = file.stat().st_size > MAX_COMPARED_BYTES
        with open_unpacked(file) as opened:
            for member, stream in archives.walk(opened, self._enters):
                kind = self._new_kind(member, stream)
                if kind in (kinds.IMAGE, kinds.ARCHIVE):
                    self.has_new_images, patience = True, patience - 1
                    if patience < 0 and not self.matched:
                        return
                elif kind in kinds.DATA:
                    self.other_data = kind

    def _enters(self, member: Member, stream: IO[bytes]) -> bool:
        return not self._is_left_out(member) and not self._match(member, stream)[0]

    def _is_left_out(self, member: Member) -> bool:
        return is_in_litter(member.path) or self._listing.excludes.member(self._path, member.path)

    def _new_kind(self, member: Member, stream: IO[bytes]) -> str | None:
        """Return a member's kind, unless the source has it already."""
        kind = kinds.kind_by_name(member.path)
        if member.is_folder or self._is_left_out(member) or kind == accounting.NOT_IMAGE:
            return None
        if kind == kinds.ARCHIVE:  # one that was not entered
            return kind if member.problem else None
        is_matched, head = self._match(member, stream)
        if is_matched:
            return None
        if head is None:
            return kinds.kind_of_member(member, stream)
        return kinds.kind_of(member.path, lambda _: head)

    def _match(self, member: Member, stream: IO[bytes]) -> tuple[bool, bytes | None]:
        """Return whether it lies unpacked, and its first bytes if it had to be read."""
        name, size, head = name_of(member.path), member.location.size, None
        same = {} if member.problem else self._files.of_size(name, size)
        if same and not (self._is_huge and name.lower().endswith(_SIZED_BY_CONTENT)):
            opened = archives.open_member(stream, member.location)
            digest = xxhash.xxh3_64(head := opened.read(HEAD_BYTES))
            while block := opened.read(1 << 20):
                digest.update(block)
            same = self._files.of_content(name, size, int.from_bytes(digest.digest(), signed=True))
        # A file stands for one member, even if others have the same bytes.
        if (count := self.matched.get(id(same), 0)) >= len(same):
            return False, head
        self.matched[id(same)] = count + 1
        homes = folder_of(self._path), archives.without_suffix(self._path)
        if any(joined(home, member.path) in same for home in homes):
            self.in_place.append(member.path)
        return True, head
