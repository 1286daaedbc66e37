"""A `datasets.Dataset` without a transform, whose images are read undecoded from its table."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...common import accounting
from ...common.rows import Arrays, Int64s
from ...errors import Ambiguous
from ..format import Options
from ..formats.tables.input import NO_IMAGE
from ..formats.tables.schema import Schema
from ..formats.tables.values import image_cells, null_paths, plain
from .items import Items, Picture, item_error

_ROWS_AT_ONCE = 32


class TableItems(Items):
    """Its rows in their present order, whatever was selected, shuffled or filtered."""

    def __init__(self, dataset: Any, options: Options) -> None:
        super().__init__(dataset.with_format("arrow"))
        try:
            schema = Schema.of(dataset.features.arrow_schema, options)
        except Ambiguous as error:
            problem = str(error).replace(", or leave the file out with `exclude`", "")
            raise Ambiguous(f"the dataset: {problem}") from None
        nulls = (null_paths(x, chunk) for x in schema.sources for chunk in dataset.data[x].chunks)
        self.schema = schema.with_nulls(set().union(*nulls))
        if schema.has_named_labels:
            # Of all its table, so that a selection numbers the classes as the whole does.
            names = set(dataset.data[schema.label].unique().to_pylist()) - {None}
            self.schema = replace(self.schema, classes=tuple(sorted(names)))
        self.label_columns, self.classes, self.unread = self.schema.columns, self.schema.classes, {}
        for column, reason in schema.unread:
            accounting.add(self.unread, reason, column)

    def read_pictures(self, numbers: Int64s) -> Iterator[Picture]:
        for start in range(0, len(numbers), _ROWS_AT_ONCE):
            some = numbers[start : start + _ROWS_AT_ONCE].tolist()
            chunks = self.dataset[some][self.schema.images].chunks
            cells = (cell for chunk in chunks if len(chunk) for cell in image_cells(plain(chunk)))
            for number, cell in zip(some, cells, strict=True):
                if cell is None:
                    yield Picture(item_error(number, NO_IMAGE))
                else:
                    yield Picture.at(number, cell) if isinstance(cell, str) else Picture.of(cell)

    def read_columns(self, numbers: Int64s) -> Arrays:
        if not (self.schema.sources and len(numbers)):
            return self.schema.no_rows()
        table = self.dataset[numbers.tolist()].select(self.schema.sources).combine_chunks()
        batch = {name: plain(table[name].chunk(0)) for name in self.schema.sources}
        return self.schema.convert(batch, len(numbers))
