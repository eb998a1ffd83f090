"""Limits on input, far above real use. Past them, reading stops before much memory is spent."""

MAX_ROW_CHARACTERS = 10_000_000
MAX_COLUMNS = 100_000
MAX_FEATURES = 100_000
#: Of a label column, and of a categorical feature column.
MAX_CLASSES = 50_000
#: Tuners hold tables of labels by classes.
MAX_TASK_CLASSES = 10_000
#: Node numbers fit 31 bits, so that an edge is one 64-bit sort key.
MAX_NODES = 2**31 - 1
MAX_JSON_BYTES = 1 << 30
#: Of the cells of a table that is read whole: labels or items.
MAX_WHOLE_BYTES = 10**9
MAX_SMILES_CHARACTERS = 10_000

#: Work is cut into slices of this size whatever the memory and the number of workers, so that neither alters a store.
SLICE_BYTES = 16 << 20
SLICE_ROWS = 1 << 20


def rows_per_slice(width: int) -> int:
    """How many rows of `width` float32 values make a slice."""
    return min(SLICE_ROWS, max(1, SLICE_BYTES // (4 * max(width, 1))))


def row_slices(count: int, size: int) -> list[slice]:
    """`count` rows in slices of `size`; one empty slice if there are none."""
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
