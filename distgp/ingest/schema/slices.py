"""The slices of a typed graph, from its rows and its links."""

import numpy as np
import pyarrow as pa

from distgp.formats.manifest import FeatureSpace
from distgp.formats.schema import NodeTable
from distgp.tables.keys import hash_keys, mix_hashes

#: The hash of a row without a key reads at most so many of its values.
HASHED_VALUES = 32


def flat_space(tables: list[NodeTable], text_model: str | None = None) -> FeatureSpace:
    """That of `FlatFeatures`."""
    width = len(tables) + sum(column.flat_width for table in tables for column in table.columns)
    return FeatureSpace(width=width, origin="table", text_model=text_model)


def node_hashes(kind: str, hashes: np.ndarray) -> np.ndarray:
    """Equal keys of different kinds are different nodes."""
    return mix_hashes(hashes, hash_keys(pa.array([kind])))


def content_hashes(links: np.ndarray, times: np.ndarray, x: np.ndarray) -> np.ndarray:
    """For rows without a key, from a hash of their links."""
    hashes = mix_hashes(links, times)
    for column in np.nan_to_num(x[:, :HASHED_VALUES]).view(np.uint32).T:
        hashes = mix_hashes(hashes, column)
    return hashes


def ragged(x: np.ndarray) -> pa.Array:
    """[rows, width] as a list column that rows of other widths can join."""
    return pa.ListArray.from_arrays(np.arange(len(x) + 1, dtype=np.int32) * x.shape[1], x.astype(np.float32).ravel())


def link_columns(src: np.ndarray, dst: np.ndarray, relation: int, times: np.ndarray) -> dict[str, np.ndarray]:
    """Of an edge slice. A link exists from the later of its two rows' times."""
    return {
        "src": src.astype(np.int32),
        "dst": dst.astype(np.int32),
        "edge_type": np.full(len(src), 2 * relation, np.int16),
        "time": np.maximum(times[src], times[dst]),
    }
