"""`Format`: how a format finds its files in a source, and opens them with the user's options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import PylatentError
from ..images.pixels import Range
from ..io.remote import AnyPath
from .dataset import Dataset
from .listing.files import Listing
from .listing.splits import by_split, select_splits


@dataclass(frozen=True)
class Options:
    """The options of `open_dataset` that formats look at, parsed."""

    split: str | None = None
    subset: str | None = None
    key: str | None = None
    label_key: str | None = None
    layout: str | None = None
    pixel_range: Range | None = None
    folders: tuple[str, ...] | None = None
    fps: float | None = None

    def given(self) -> dict[str, Any]:
        """Return those that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def refuse_unused(self, source: AnyPath | str, format: str, used: tuple[str, ...]) -> None:
        """Raise if an option was given that is not among those that the format uses."""
        if unused := self.given().keys() - used:
            raise PylatentError(
                f"{source}: is read as {format}, which takes no `{min(unused)}`. Leave that out."
            )


Find = Callable[[Listing, Options], list[str]]


class Format(NamedTuple):
    """An entry of the table in `formats/__init__.py`."""

    name: str  # as the `format` option takes it
    description: str  # of its files, for the error when a source has none that can be read
    find: Find  # its files, among those that no earlier format has taken
    open: Callable[[Listing, list[str], Options], Dataset]
    options: tuple[str, ...] = ()  # the members of `Options` that it takes, besides `split`
    # Its files are known by more than their suffix, so a few others beside them are just ignored.
    is_distinct: bool = False
    lists_its_files: bool = False  # so a gap in their numbering means nothing


def by_suffix(*suffixes: str) -> Find:
    """Return a `Format.find` that takes the files whose names end so, in any case."""
    return lambda listing, _: listing.with_suffix(*suffixes)


def choose_files(
    listing: Listing, paths: list[str], options: Options
) -> tuple[list[str], list[str]]:
    """Return the paths of the chosen split, going by their names, and the names of all splits.

    Broken links are added, so that they fail by name.
    """
    splits = by_split(paths := listing.with_broken_links(paths))
    return select_splits(listing.source, paths, splits, options.split), list(splits)
