"""MNIST's idx files, gzipped or not."""

import re
import struct
from contextlib import suppress

from ...common.accounting import COPY
from ...common.rows import Arrays
from ...errors import PylatentError
from ...io.compression import is_compressed, open_decompressed, same_content
from ...io.files import File
from ...io.remote import AnyPath
from ..arrays.input import ArrayInput
from ..arrays.storage import MAX_DEFLATE_RATIO, FileArray, StoredArray, StreamedArray
from ..dataset import Dataset
from ..format import Format, Options
from ..input import CLASS_COLUMN
from ..listing.exclusion import Exclusion
from ..listing.files import Listing, folder_of, group_paths, join_path, name_of
from ..listing.splits import select_splits, split_in_name

_NAME = re.compile(
    r"(.*?)[-._](?:idx(\d)?(?:[-._](?:u?byte|short|int|float|double))?|ubyte)(\.gz)?", re.IGNORECASE
)
_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def _find(listing: Listing, options: Options) -> list[str]:
    named = (path for path in listing.paths if _NAME.fullmatch(name_of(path)))
    return [path for path in named if _rank(listing.root / path)]


def _stem(file: AnyPath) -> str:
    """Return what the file holds, such as `train-images`."""
    match = _NAME.fullmatch(file.name)
    return match[1].lower() if match else ""


def _rank(file: AnyPath) -> int:
    """Return the number of axes, by name or header. Other files that end in .idx have 0."""
    match = _NAME.fullmatch(file.name)
    if match and match[2]:
        return int(match[2])
    with suppress(Exception):
        return len(_locate(file).shape) if file.is_file() else 0
    return 0


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    # torchvision keeps each file both gzipped and plain. The plain one is faster.
    kept: dict[tuple[AnyPath, str], AnyPath] = {}
    copies = []
    for path in sorted(paths, key=len):
        file = listing.root / path
        first = kept.setdefault((_dataset_folder(file), _stem(file)), file)
        if first != file and same_content(first, file):
            copies.append(path)
    listing.mark_ignored(COPY, copies)
    paths = [path for path in paths if path not in copies and _rank(listing.root / path) >= 3]
    if not paths:
        raise PylatentError(f"{listing.source}: has labels, but no idx3 file of images. Add it.")
    splits = group_paths(paths, lambda path: split_in_name(name_of(path)))
    if several := next((files for files in splits.values() if len(files) > 1), None):
        raise PylatentError(
            f"{listing.source}: holds several data sets ({several[0]} and {several[1]}). "
            "Name the folder or the file of one."
        )
    inputs = [
        _Idx(listing.root / path, path, options, listing.excludes)
        for path in select_splits(listing.source, paths, splits, options.split)
    ]
    for array in inputs if any(array.file.companions for array in inputs) else ():
        array.label_columns = CLASS_COLUMN
    return _Idx.infer_dataset(listing.source, inputs, list(splits))


def _dataset_folder(file: AnyPath) -> AnyPath:
    """Return the data set's folder. Some archivers put each file in a folder of its own name."""
    return file.parent.parent if _NAME.fullmatch(file.parent.name) else file.parent


class _Idx(ArrayInput):
    def __init__(self, file: AnyPath, path: str, options: Options, excludes: Exclusion) -> None:
        stem, self.axes = _stem(file), "NHW" if _rank(file) == 3 else None
        folder, wanted = _dataset_folder(file), stem.replace("images", "labels")
        beside = [*folder.iterdir(), *folder.glob("*idx*/*")] if wanted != stem else []
        labels = [other for other in beside if _stem(other) == wanted and not other.is_dir()]
        labels = [other for other in labels if not excludes(join_path(folder_of(path), other.name))]
        labels.sort(key=lambda other: (len(str(other)), str(other)))
        super().__init__(File(file, *labels[:1]), path, options)

    def find_frames(self) -> StoredArray:
        return _locate(self.file.path)

    def find_labels(self) -> Arrays:
        for file in self.file.companions:
            with File(file).pinned():
                labels = _locate(file).whole()
            return {"labels": labels[:, 0] if labels.ndim == 2 else labels}  # QMNIST has 8 columns
        return {}


def _locate(file: AnyPath) -> StoredArray:
    with open_decompressed(file) as stream:
        zeros, kind, rank = struct.unpack(">HBB", stream.read(4))
        if zeros or kind not in _DTYPES or not rank:
            raise ValueError("it does not start as an idx file does")
        shape, offset = struct.unpack(f">{rank}I", stream.read(4 * rank)), stream.tell()
    if is_compressed(file):
        streamed = StreamedArray(file, offset, shape, _DTYPES[kind])
        if streamed.nbytes > file.stat().st_size * MAX_DEFLATE_RATIO:
            raise streamed.unfilled()
        return streamed
    array = FileArray(file, offset, shape, _DTYPES[kind])
    if offset + array.nbytes < file.stat().st_size:
        raise ValueError(f"it holds more than the shape {shape} that it declares")
    return array


MNIST = Format(
    "idx", "MNIST's *-idx3-ubyte", _find, _open, ("layout", "pixel_range"), is_distinct=True
)
