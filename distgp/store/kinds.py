"""Which nodes are of which kind. Within each part, a kind's nodes follow each other, in the order of the tables."""

import numpy as np

from distgp.formats.manifest import Manifest


class NodeTypeIndex:
    """A store without tables has the one kind 0."""

    def __init__(self, manifest: Manifest) -> None:
        sizes = [table.rows for table in manifest.tables] or [[part.nodes for part in manifest.parts]]
        self.count = len(sizes)
        #: [parts, kinds] how many nodes each run has, and the first of them.
        self.sizes = np.array(sizes, np.int64).T
        self.starts = self.sizes.cumsum().reshape(self.sizes.shape) - self.sizes

    def type_of(self, nodes: np.ndarray) -> np.ndarray:
        return (self.starts.ravel().searchsorted(nodes, "right") - 1) % self.count

    def nodes_of(self, kind: int) -> np.ndarray:
        runs = zip(self.starts[:, kind], self.sizes[:, kind], strict=True)
        return np.concatenate([np.arange(start, start + size) for start, size in runs])

    def rows_of(self, kind: int, nodes: np.ndarray, first_part: int = 0) -> np.ndarray:
        """Where nodes of this kind stand among those of their kind, counted from a part's first."""
        starts = self.starts[first_part:, kind]
        sizes = self.sizes[first_part:, kind]
        offsets = sizes.cumsum() - sizes - starts
        return nodes + offsets[starts.searchsorted(nodes, "right") - 1]
