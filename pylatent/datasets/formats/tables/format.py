"""The formats `parquet` and `arrow`."""

from functools import partial
from typing import Any

from ....errors import import_extra
from ....images.signatures import SUFFIXES
from ....io.files import File
from ...dataset import Dataset
from ...format import Format, Options
from ...listing.files import Listing, merge_sorted
from .names import ARROW_SUFFIXES, PARQUET_SUFFIXES, left_over, without_notes


def _find(suffixes: tuple[str, ...], listing: Listing, options: Options) -> list[str]:
    """Return the tables, and the loose images too if the first table has paths for images."""
    tables = without_notes(listing, listing.with_suffix(*suffixes))
    if tables and suffixes == ARROW_SUFFIXES:
        listing.reasons.update(left_over(listing, tables))
        tables = [path for path in tables if path not in listing.reasons]
    images = listing.with_suffix(*SUFFIXES) if tables else []
    if images and _opening().names_files(File(listing.root / tables[0]), options):
        return merge_sorted(images, tables)
    return tables


def _open(listing: Listing, paths: list[str], options: Options) -> Dataset:
    dataset: Dataset = _opening().open_tables(listing, paths, options)
    return dataset


def _opening() -> Any:
    return import_extra(f"{__package__}.opening", "parquet")


_OPTIONS = ("key", "label_key", "pixel_range")
PARQUET = Format("parquet", "Parquet", partial(_find, PARQUET_SUFFIXES), _open, _OPTIONS, True)
ARROW = Format("arrow", "Arrow", partial(_find, ARROW_SUFFIXES), _open, _OPTIONS, True)
