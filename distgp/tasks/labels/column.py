"""One column of a labels table, whose cells are classes, values, or lists of labels."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.tables.cells import is_list
from distgp.tables.table import Table
from distgp.tasks.labels.multi_label import split_lists

_DECIMAL = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
#: A value to regress counts as finite below this.
MAX_VALUE = 1e30
#: Joins the labels of a list column's cell, so that equal lists can be found as equal strings.
_JOINER = "\0"


def is_blank(table: Table, name: str) -> np.ndarray:
    cells = table.array(name)
    blank = cells.is_null(nan_is_null=True)
    if pa.types.is_string(cells.type):
        blank = pc.or_kleene(blank, pc.equal(pc.utf8_trim_whitespace(cells), ""))
    return blank.to_numpy(False)


class LabelColumn:
    """By default, a task is a regression if all its labels are numbers and some have a fraction."""

    def __init__(self, table: Table, name: str, regression: bool | None) -> None:
        self.table = table
        self.name = name
        self.regression = regression
        cells = table.array(name)
        #: Whether its cells have the type of a list.
        self.holds_lists = is_list(cells.type)
        if self.holds_lists:
            cells = self._joined(cells)
        elif not pa.types.is_floating(cells.type):
            cells = table.written(name)
        declared_text = table.typed and pa.types.is_string(cells.type)
        encoded = pc.if_else(is_blank(table, name), None, cells).dictionary_encode()
        #: Each row's index into the distinct `labels`, or -1 for a blank.
        self.codes = encoded.indices.fill_null(-1).to_numpy()
        self.labels = [int(v) if isinstance(v, float) and v.is_integer() else v for v in encoded.dictionary.to_pylist()]
        text = encoded.dictionary.cast(pa.string())
        self.is_number = pc.match_substring_regex(text, _DECIMAL).to_numpy(False) & (not declared_text)
        self.is_fraction = pc.match_substring_regex(text, r"[.,]\d*[1-9]|[eE]-").to_numpy(False)

    def _joined(self, cells: pa.Array) -> pa.Array:
        try:
            return pc.binary_join(cells.cast(pa.list_(pa.string())), _JOINER)
        except pa.ArrowException:
            raise InputError(
                f'{self.table.name}: column "{self.name}" holds {cells.type}, but labels are integers or strings.'
            ) from None

    def is_regression(self, rows: np.ndarray) -> bool:
        if self.regression is not None:
            return self.regression
        return bool(self.is_number[self.codes[rows]].all() and self.is_fraction[self.codes[rows]].any())

    def values(self, rows: np.ndarray) -> np.ndarray:
        part = replace(self.table, data=self.table.data.select([self.name])).take(rows)
        values = part.numbers(self.name)
        part.refuse(~(np.abs(values) < MAX_VALUE), self.name, "{} is not a finite number. Correct it.")
        return values.astype(np.float32)

    def lists(self, codes: np.ndarray) -> list[list[str]]:
        """Each of these `labels`, as the several that it lists."""
        cells = [str(self.labels[code]) for code in codes]
        if self.holds_lists:
            return [list(filter(None, cell.split(_JOINER))) for cell in cells]
        return split_lists(cells)
