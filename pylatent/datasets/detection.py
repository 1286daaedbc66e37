"""Detecting a source's format, and accounting for its other files."""

from dataclasses import replace

from ..common import accounting
from ..common.accounting import ANOTHER_FORMAT, Tally, some_of
from ..common.rows import Kind
from ..errors import PylatentError
from ..io import archives
from .dataset import Dataset
from .format import Format, Options
from .formats import FORMATS
from .formats.images.collection import collection_format
from .formats.tables.names import without_notes
from .listing import kinds
from .listing.caches import CACHE, find_caches
from .listing.files import Listing, group_paths, merge_sorted, without
from .listing.numbered import find_gaps
from .listing.redundant import mark_redundant_archives

_COLLECTION = "images+webdataset"
_TO_UNPACK = (kinds.ARRAYS, kinds.UNREAD_ARCHIVE)


def open_files(listing: Listing, format: str | None, options: Options) -> Dataset:
    """Open a source in its format, and account for each of its files that is not an input."""
    known = {entry.name: entry for entry in FORMATS}
    names = _COLLECTION.split("+") if format == _COLLECTION else [format] if format else list(known)
    if not set(names) <= known.keys():
        raise PylatentError(
            f"`format` is {format!r}. Use one of {', '.join(known)} or {_COLLECTION}."
        )
    formats = [known[name] for name in names]
    found = _files_by_format(listing, formats, options)
    unreadable = _unreadable_data(listing)
    if not found:
        raise _nothing_found(listing, formats, unreadable)
    name = _choose_format(listing, found, {} if format else unreadable)
    options.refuse_unused(listing.source, name, ("split", *known[name].options))
    for other, paths in found.items():
        listing.mark_ignored(ANOTHER_FORMAT, paths if other != name else ())
    paths = found[name]
    if listing.source is listing.root and not known[name].lists_its_files:
        paths = _with_missing_parts(listing, name, paths)
    dataset = known[name].open(listing, paths, options)
    if listing.packed_data and not format:
        raise _several_formats(listing, {name: paths}, listing.packed_data)
    unread = _account(listing, paths if options.split else [], dataset)
    return replace(dataset, format=dataset.format or name, unread=unread, notes=listing.notes)


def _files_by_format(
    listing: Listing, formats: list[Format], options: Options
) -> dict[str, list[str]]:
    """Return the files that each format takes. Mark the others as ignored."""
    found: dict[str, list[str]] = {}
    left = listing
    takes_images = any(format.name == "images" for format in formats)
    listing.mark_ignored(CACHE, find_caches(listing) if takes_images else ())
    for format in formats:
        if paths := format.find(left, options):
            found[format.name] = paths
            left = left._replace(paths=without(left.paths, [*paths, *listing.reasons]))
    collected = found.pop("webdataset", [])
    for path, kind in zip(left.paths, kinds.kinds_of_files(listing.root, left.paths), strict=True):
        is_zip = kind == kinds.ARCHIVE and path.lower().endswith(archives.ZIP_SUFFIXES)
        if takes_images and (is_zip or kind == kinds.IMAGE):
            collected.append(path)
        else:
            is_readable = kind in (kinds.IMAGE, kinds.ARCHIVE, kinds.ARRAYS)
            listing.reasons[path] = ANOTHER_FORMAT if is_readable else kind
    packed = [path for path in collected if archives.is_archive(path)]
    loose_files = sum(map(len, found.values())) + len(collected) - len(packed)
    mark_redundant_archives(listing, packed, loose_files)
    collected = [path for path in collected if path not in listing.reasons]
    if images := merge_sorted(found.pop("images", []), collected):
        found = {"images": images} | found
    return found


def _with_missing_parts(listing: Listing, format: str, paths: list[str]) -> list[str]:
    """Return `paths` with the files that their numbered sets lack, so that those fail by name."""
    # Those that are unpacked or hold no image belong to their sets too.
    spare = [path for path, reason in listing.reasons.items() if reason != ANOTHER_FORMAT]
    parts = paths
    if format == "images":
        parts = listing._replace(paths=paths + spare).with_suffix(*archives.SUFFIXES)
    missing, doubtful = (list(filter(listing.would_hold, gaps)) for gaps in find_gaps(parts))
    if doubtful:
        listing.notes.append(f"The numbering of the files skips {some_of(doubtful)}.")
    return merge_sorted(paths, missing)


def _unreadable_data(listing: Listing) -> dict[str, list[str]]:
    """Return the files that may hold images, in a form that no format reads, by their kind."""
    paths = sorted(path for path, kind in listing.reasons.items() if kind in kinds.DATA)
    data = group_paths(paths, listing.reasons.get)
    if tables := without_notes(listing, data.pop(kinds.PARQUET, [])):
        data[kinds.PARQUET] = tables
    return data


def _nothing_found(
    listing: Listing, formats: list[Format], unreadable: dict[str, list[str]]
) -> PylatentError:
    for kind, paths in unreadable.items():
        is_packed = kind in _TO_UNPACK or archives.is_archive(paths[0])
        form = "mp4" if kind == kinds.VIDEO else "images"
        remedy = f"Unpack {paths[0]} first" if is_packed else f"Save {paths[0]} as {form} first"
        return PylatentError(
            f"{listing.source}: holds nothing that pylatent reads ({kind}). {remedy}."
        )
    problem = "holds nothing that pylatent reads" if listing.paths else "is empty"
    if accounting.EXCLUDED in listing.unlisted:
        problem += " but for what is excluded"
    wanted = "; ".join(format.description for format in formats)
    return PylatentError(f"{listing.source}: {problem}. Name a folder with one of: {wanted}.")


def _account(listing: Listing, in_splits: list[str], dataset: Dataset) -> Tally:
    """Return the listing's files that are not inputs, by reason. No format can leave one out."""
    others = without(listing.paths, list(dataset.by_path))
    beside = [x for x in listing.unmatched if listing.reasons.get(x) == accounting.METADATA]
    files = [source.file for source in dataset.inputs if source.kind != Kind.FILES]
    read = {file.path for file in files}
    metadata = {companion for file in files for companion in file.companions}
    unchosen = set(others).intersection(in_splits)
    unread: Tally = {}
    for path in others + beside:
        if listing.reasons.get(path) == accounting.LINKED:
            continue
        file = listing.root / path if read else None  # slow, and each image may have a caption
        if file in read:
            continue
        if file in metadata:
            reason = accounting.METADATA
        elif path in listing.broken_links:
            reason = accounting.BROKEN_LINK
        else:
            default = accounting.OTHER_SPLIT if path in unchosen else accounting.NOT_IMAGE
            reason = listing.reasons.get(path, default)
        accounting.add(unread, reason, path)
    return accounting.merged([listing.unlisted, unread])


def _choose_format(
    listing: Listing, found: dict[str, list[str]], unreadable: dict[str, list[str]]
) -> str:
    distinct = [format.name for format in FORMATS if format.is_distinct and format.name in found]
    first, *others = sorted(found, key=lambda name: name not in distinct)
    strays = [path for name in others for path in found[name]]
    if unreadable or (others and (distinct != [first] or len(strays) > len(found[first]))):
        raise _several_formats(listing, found, unreadable)
    return first


def _several_formats(
    listing: Listing, found: dict[str, list[str]], unreadable: dict[str, list[str]]
) -> PylatentError:
    named = {collection_format(x) if name == "images" else name: x for name, x in found.items()}
    others = {f"unreadable {kind}" if kind in named else kind: x for kind, x in unreadable.items()}
    each = (f"{name} ({len(x):,}, such as {x[0]})" for name, x in (named | others).items())
    unpack = " To read such an archive, unpack it first." * any(k in unreadable for k in _TO_UNPACK)
    convert = " To read such a video, save it as mp4, outside any archive." * (
        kinds.VIDEO in unreadable
    )
    return PylatentError(
        f"{listing.source}: holds files of several formats: {' and '.join(each)}. Choose with "
        f"{' or '.join(f'`format={name!r}`' for name in named)}, "
        f"or leave files out with `exclude`.{unpack}{convert}"
    )
