"""Finding a collection's metadata, and the columns that it gives."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ....common.accounting import METADATA, OTHER_SPLIT, Count, with_examples
from ....common.paths import PathTable
from ....common.rows import Arrays, picked
from ....common.widening import TEXT, column_kind, common_dtype
from ....errors import Ambiguous, PylatentError
from ....io.remote import RemotePath
from ....io.spill import Spilled
from ....io.urls import is_outage
from ...columns import CAPTION
from ...input import CLASS_COLUMN, BadRows, Column
from ...listing.files import Listing
from .archive import ImageArchive
from .labels import ImageLabels
from .metadata.classes import TableClasses
from .metadata.loose import LooseMetadata
from .metadata.records import SUFFIXES, YOLO
from .metadata.sidecars import find_sidecars
from .table_rows import Tables

_IMAGES_SAMPLED = 16


class Metadata:
    """The sidecars and tables of a collection. Of the sidecars, opening it reads only a sample.

    `columns` is what the tables and that sample have. Other images may add to it as they are read.
    """

    def __init__(
        self,
        listing: Listing,
        loose: list[str],
        packed: Sequence[ImageArchive],
        labels: ImageLabels,
        label_key: str | None,
    ) -> None:
        read = list(labels.read)
        self._listing, tables = listing, Tables(listing, loose, packed, read)
        self._classes = _table_classes(listing, tables, packed, labels, label_key)
        self.classes = self._classes.names if self._classes else labels.classes
        self._packed_labels = tables.by_archive(self._classes.labels) if self._classes else {}
        self.absent, self.columns = list(tables.absent), dict(tables.columns)
        self._paths = listing.metadata_files(*SUFFIXES) if loose else []
        self._numbers = find_sidecars(loose, self._paths) if self._paths else None
        self._loose, self._rows = loose, tables.loose_rows
        has_any = tables.has_row
        has_text = any((x.index.sidecar_numbers[:, :2] >= 0).any() for x in read)
        samples: list[Callable[[], Arrays]] = []
        if self._numbers is not None:
            has_own = (self._numbers >= 0).any(1)
            has_any = has_any | has_own
            has_text |= bool((self._numbers[:, :2] >= 0).any())
            samples.append(self._at(np.flatnonzero(has_own)[:_IMAGES_SAMPLED]).columns)
        for archive in [x for x in read if len(x.index.sidecars)][:1]:
            rows = np.flatnonzero((archive.index.sidecar_numbers >= 0).any(1))[:_IMAGES_SAMPLED]
            samples.append(partial(archive.metadata.columns, archive.index, rows, True))
        for sample in samples:
            self._declare(sample)
        if has_text and YOLO not in self.columns:
            self.columns = {CAPTION: Column(TEXT)} | self.columns
        for archive in packed:
            archive.metadata.declared = self.columns
        self._has_any = has_any
        self._table = PathTable(loose) if self.columns or has_any.any() else None

    def _declare(self, read_sample: Callable[[], Arrays]) -> None:
        try:
            found = read_sample()
        except BadRows as error:  # they fail when they are read
            found = error.columns
        except PylatentError as error:
            if is_outage(error):
                raise
            return
        for name, values in found.items():
            known = {self.columns[name].dtype} if name in self.columns else set()
            self.columns[name] = Column(common_dtype(known | {column_kind(values)}))

    def of(self, paths: list[str]) -> LooseMetadata | None:
        """Return the metadata of some loose images, unless the collection has none."""
        return self._at(self._table.numbers(paths)) if self._table is not None else None

    @property
    def class_column(self) -> dict[str, Column]:
        """The column of classes, if a table gives them."""
        return CLASS_COLUMN if self._classes else {}

    def labels_of(self, paths: list[str]) -> Arrays:
        """Return `class_column` for some loose images."""
        if self._classes is None or self._table is None:
            return {}
        return {"labels": self._classes.labels[self._table.numbers(paths)]}

    def labels_in(self, archive: ImageArchive) -> Arrays:
        """Return `class_column` for an archive's rows."""
        return {x: self._packed_labels.get(archive, np.array([-1])) for x in self.class_column}

    def _at(self, images: np.ndarray) -> LooseMetadata:
        """An image that is absent has the number -1, and fails whatever its metadata is."""
        root, files = self._listing.root, np.full((len(images), len(SUFFIXES)), None)
        if self._numbers is not None:
            numbers = np.where(images[:, None] < 0, -1, self._numbers[images])
            paths: list[str] | list[RemotePath] = picked(self._paths, numbers[numbers >= 0])
            if isinstance(root, RemotePath):  # without the listing, which is large
                paths = [RemotePath(f"{root}/{x}", (root / str(x)).stamp) for x in paths]
            files[numbers >= 0] = np.fromiter(paths, object, len(paths))
        rows = self._rows[images] if self._loose else Spilled(b"", np.zeros((len(images), 2), int))
        return LooseMetadata(str(root), files, rows, self.columns)

    def account(self, chosen: list[str]) -> None:
        """Record which sidecars are read, and note the images that have no metadata."""
        if self._table is None:
            return
        images = self._table.numbers(chosen)
        images = images[images >= 0]
        if self._numbers is not None:
            for reason, numbers in (OTHER_SPLIT, self._numbers), (METADATA, self._numbers[images]):
                self._listing.mark_ignored(reason, picked(self._paths, numbers[numbers >= 0]))
        if CAPTION in self.columns and len(bare := images[~self._has_any[images]]):
            some = with_examples(Count(count=len(bare), examples=picked(self._loose, bare[:3])))
            self._listing.notes.append(f"These images have no caption, so theirs is empty: {some}.")


def _table_classes(
    listing: Listing,
    tables: Tables,
    packed: Sequence[ImageArchive],
    labels: ImageLabels,
    label_key: str | None,
) -> TableClasses | None:
    """Return the tables' classes, unless members such as `.cls` or folders give others."""
    if labels.has_label_members:
        return None
    found = tables.classes(label_key)
    if label_key and not found:
        for archive in packed:
            _ = archive.index  # if one cannot be read, its own error is the likelier cause
        raise Ambiguous(
            f"{listing.source}: has no {label_key}. Check `label_key`, which names an archive's "
            "member, or a table's column of integers or names."
        )
    # A single folder only holds the images.
    if found and not label_key and "labels" in labels.columns and len(labels.classes) != 1:
        if found.names != labels.classes:
            listing.notes.append(
                "The classes are the folders. To take them from the table, name its column with "
                "`label_key`."
            )
        return None
    return found
