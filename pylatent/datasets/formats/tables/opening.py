"""From a source's tables to a dataset: the schema that they share, and the files that they name."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ....common.accounting import LINKED
from ....errors import PylatentError
from ....images.signatures import SUFFIXES
from ....io.concurrency import concurrently
from ....io.files import File
from ....io.remote import RemotePath
from ...dataset import Dataset
from ...format import Options
from ...gather import InputTable
from ...listing.files import Listing, folder_of, without
from ...listing.kinds import PARQUET, kind_by_name
from ...listing.splits import select_splits
from .files import Cursor, Table, open_table, remote_arrow_schema
from .input import TableInput
from .names import is_parquet, tables_by_split
from .schema import Schema
from .values import image_cells

_UNNAMED = "image that no table names"


class _Survey(NamedTuple):
    schema: Schema
    null_paths: set[tuple[str, ...]] | None  # None if only a download would tell


def open_tables(listing: Listing, paths: list[str], options: Options) -> Dataset:
    """Open the tables among `paths`. The others are images that they may name."""
    tables = listing.with_broken_links([x for x in paths if kind_by_name(x) == PARQUET])
    splits = tables_by_split(listing, tables)
    chosen = select_splits(listing.source, tables, splits, options.split)
    files = {path: File(listing.root / path) for path in tables}
    surveys = _survey_all({path: files[path] for path in chosen}, options)
    schema = _shared_schema(list(surveys.values()))
    if schema.has_named_labels:
        # Every split must give a class the same number, whichever is chosen.
        names = concurrently(lambda file: _class_names(file, schema), list(files.values()))
        schema = replace(schema, classes=tuple(sorted(set().union(*names))))
    inputs = [TableInput(files[path], path, schema, options) for path in chosen]
    if listing.with_suffix(*SUFFIXES):
        if not options.split:
            listing.mark_ignored(_UNNAMED, without(paths, tables))
        _link(listing, [x for x in inputs if x.path in surveys], surveys, tables)
    return Dataset(
        listing.source,
        InputTable(inputs),
        is_encoded=True,
        label_columns=schema.columns,
        classes=list(schema.classes),
        splits=list(splits),
    )


def names_files(file: File, options: Options) -> bool:
    """Return whether some of a table's rows have a path in the place of an image."""
    with suppress(PylatentError):  # it fails when it is read
        survey = _survey(file, options)
        return next(_named_paths(file, survey), None) is not None
    return False


def _survey(file: File, options: Options) -> _Survey:
    with file.pinned():
        if isinstance(file.path, RemotePath) and not is_parquet(file.path.name):
            return _Survey(Schema.of(remote_arrow_schema(file.path), options), None)
        with open_table(file.path, in_part=True) as table:
            schema = Schema.of(table.schema, options)
            # img2dataset's tables always have nulls, and come in thousands with long footers.
            nulls = {("error_message",)} if schema.has_status else table.null_paths()
            return _Survey(schema, {*nulls})


def _survey_all(files: dict[str, File], options: Options) -> dict[str, _Survey]:
    """Survey the files that can be read, or raise if none can. The others fail later, by name."""
    schemas: dict[Schema, Schema] = {}  # thousands of files may each list thousands of classes

    def attempt(file: File) -> _Survey | PylatentError:
        try:
            schema, null_paths = _survey(file, options)
        except PylatentError as error:
            return error
        return _Survey(schemas.setdefault(schema, schema), null_paths)

    results = dict(zip(files, concurrently(attempt, list(files.values())), strict=True))
    errors = [result for result in results.values() if isinstance(result, PylatentError)]
    if len(errors) == len(results):
        raise errors[0]
    return {path: result for path, result in results.items() if isinstance(result, _Survey)}


def _shared_schema(surveys: list[_Survey]) -> Schema:
    """Return the schema that most of the files can be read by."""
    counts = Counter(survey.schema for survey in surveys)
    fitting = {x: [other for other in counts if not x.difference(other)] for x in counts}
    schema = max(counts, key=lambda x: sum(counts[other] for other in fitting[x]))
    known = [survey.null_paths for survey in surveys if survey.schema in fitting[schema]]
    return schema.with_nulls(None if None in known else set().union(*filter(None, known)))


def _all_of(table: Table, column: str) -> Iterator[Any]:
    rows = np.arange(table.groups.starts[-1])
    return (batch[column] for batch in Cursor(table, table.groups, [column]).take(rows))


def _class_names(file: File, schema: Schema) -> set[str]:
    names = set[object]()
    with suppress(PylatentError), file.pinned(), open_table(file.path, in_part=True) as table:
        for array in _all_of(table, schema.label or ""):
            names.update(array.unique().to_pylist())
    return {name for name in names if isinstance(name, str)}


def _named_paths(file: File, survey: _Survey) -> Iterator[str]:
    """Yield the path of each row that has no bytes."""
    schema, nulls = survey
    if schema.has_paths_only or nulls is None or (schema.images, "bytes") in nulls:
        with file.pinned(), open_table(file.path) as table:
            for array in _all_of(table, schema.images):
                yield from (cell for cell in image_cells(array) if isinstance(cell, str))


def _link(
    listing: Listing, inputs: list[TableInput], surveys: dict[str, _Survey], tables: list[str]
) -> None:
    """Tell each table which files its paths name.

    A path is data, so it is only ever looked up among the source's listed files, and never opened.
    """
    root, listed = listing.root, set(listing.paths) - set(tables) - listing.broken_links
    is_remote = isinstance(root, RemotePath)
    tops = [f"{root}/"] if is_remote else [f"{os.path.abspath(root)}/", f"{root.resolve()}/"]  # noqa: PTH100

    def find(named: str, folder: str) -> str | None:
        inner = [named.removeprefix(top) for top in tops if named.startswith(top)]
        forms = dict.fromkeys([named, named.replace("\\", "/")])
        tries = (*inner, *(posixpath.join(base, form) for base in (folder, "") for form in forms))
        return next((path for path in map(posixpath.normpath, tries) if path in listed), None)

    for source in inputs:
        with suppress(PylatentError):  # it fails when it is read
            for named in _named_paths(source.file, surveys[source.path]):
                if path := find(named, folder_of(source.path)):
                    source.links[named] = root / path if is_remote else f"{root}/{path}"  # type: ignore[assignment]
                    listing.reasons[path] = LINKED
