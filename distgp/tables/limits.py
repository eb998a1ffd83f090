"""Limits on input, far above real use, at which reading stops before much memory is spent."""

MAX_ROW_CHARACTERS = 10_000_000
MAX_COLUMNS = 100_000
MAX_FEATURES = 100_000
#: The most classes in a label column, and the most categories in a feature column.
MAX_CLASSES = 50_000
#: The most classes in one task, because tuners hold tables of labels by classes.
MAX_TASK_CLASSES = 10_000
#: Node numbers fit 31 bits, so that an edge is one 64-bit sort key.
MAX_NODES = 2**31 - 1
MAX_JSON_BYTES = 1 << 30
#: The largest table of labels or items, which is read whole.
MAX_WHOLE_BYTES = 10**9
MAX_SMILES_CHARACTERS = 10_000

#: The size of a slice of work. It depends neither on the memory nor on the workers, so those cannot alter a store.
SLICE_BYTES = 16 << 20
SLICE_ROWS = 1 << 20


def rows_per_slice(width: int) -> int:
    """Return how many rows of `width` float32 values make a slice."""
    return min(SLICE_ROWS, max(1, SLICE_BYTES // (4 * max(width, 1))))


def row_slices(count: int, size: int) -> list[slice]:
    """Cut `count` rows into slices of `size`. No rows give one empty slice."""
    return [slice(start, min(start + size, count)) for start in range(0, max(count, 1), size)]
