"""An index of nodes with similar links, which gives each source its candidates for new links and their features.

A is the matrix of links, with a row for each source. Candidates come from sparse products, never from all pairs:

    like targets    A S      targets that are like those which the source has. S is the cosine of A's columns, pruned
    like sources    S' A     the targets of the sources that are most like it
    common          U D⁻¹ U  common neighbours, weighted by rarity. U is A in both directions. It needs one node type
    reverse         Aᵀ       in a directed graph, the nodes that link to the source

The most linked targets fill up every list. A timed store adds what `recency.py` describes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csr_array, eye_array

from distgp.formats.manifest import TableName
from distgp.ops import csr
from distgp.ops.products import edge_dot
from distgp.sampling import keys
from distgp.sampling.batches import SparsityPattern
from distgp.store import cache
from distgp.store.graph_store import split_by_cost
from distgp.store.reader import Store
from distgp.tasks.ids import stored_node_types, stored_pairs
from distgp.tuning.links import recency

#: Each node keeps its `ALIKE` most similar nodes, and appears in at most `ALIKE_SERVED` such lists of targets.
ALIKE = 100
ALIKE_SERVED = 300
#: A cosine is estimated from `FIRST_HOP` links of a node, and from `SECOND_HOP` links of each of those neighbours.
FIRST_HOP = 128
SECOND_HOP = 256
#: The most links of one node that a product reads.
HUB_LINKS = 1000
#: The ranks at which the truncated SVD of A gives features. The lower captures broad tastes, and the higher finer ones.
RANKS = (16, 64)
SVD_ROUNDS = 3
#: The numbers of candidates from each product and from the most linked targets. A longer top list raises them.
FROM_PRODUCT = 100
FROM_POPULAR = 50
#: The value that is added to a product before taking its log. It is small beside one common neighbour with 100 links.
SMOOTHING = 1e-3
#: The factor on an entry of the truncated SVD before arcsinh, which is then logarithmic from a tenth of a link on.
LOW_RANK_SCALE = 10
PRODUCTS = ("like_targets", "like_sources", "common", "reverse")
FEATURES = (
    *("source_links", "target_links"),
    *(f"{product}_{form}" for product in PRODUCTS for form in ("log", "relative")),
    *(f"rank_{rank}_{form}" for rank in RANKS for form in ("entry", "cosine")),
)


@dataclass(frozen=True)
class Links:
    """Reads a store's edges as the matrix A. With two node types, every link runs from the first type to the second."""

    store: Store

    @cached_property
    def node_types(self) -> np.ndarray | None:
        return stored_node_types(self.store) if self.store.manifest.kinds else None

    @property
    def symmetric(self) -> bool:
        return not (self.store.manifest.directed or self.store.manifest.kinds)

    def of_type(self, node_type: int) -> np.ndarray:
        """Return the nodes that can be sources (0) or targets (1)."""
        return (
            np.arange(self.store.manifest.nodes)
            if self.node_types is None
            else np.flatnonzero(self.node_types == node_type)
        )

    def pairs(self, table: TableName) -> np.ndarray:
        """Return each link of an edge table once, as [n, 2] ids without self-loops."""
        batches = [pairs.astype(np.int32) for pairs, _ in stored_pairs(self.store, table)]
        pairs = np.concatenate([np.zeros((0, 2), np.int32), *batches])
        return pairs[pairs[:, 0] != pairs[:, 1]]

    def known(self) -> np.ndarray:
        """Return the [n, 2] links that are not held out.

        In a timed store they include repeats, and are sorted by time.
        """
        return recency.in_time_order(self.store) if self.store.manifest.time else self.pairs("edges")

    def matrix(self, pairs: np.ndarray) -> csr_array:
        nodes = self.store.manifest.nodes
        return csr.from_pairs(np.concatenate([pairs, pairs[:, ::-1]]) if self.symmetric else pairs, (nodes, nodes))


class LinkIndex:
    """The factors of the sparse products and of the truncated SVD, for one set of links."""

    def __init__(self, links: Links, pairs: np.ndarray, arrays: dict[str, np.ndarray] | None = None) -> None:
        """Index the `pairs` of `Links.known`. `arrays` are the costly parts, if they have been computed before."""
        self.matrix = matrix = links.matrix(pairs)
        reverse = matrix if links.symmetric else matrix.T.tocsr()
        self.arrays = arrays = arrays or _costly_arrays(matrix, reverse)
        rng = np.random.default_rng(keys.subkey("hubs"))
        #: The two factors of each product that applies to this graph.
        self.products = {
            "like_targets": (matrix, _sparse(arrays, "targets")),
            "like_sources": (_sparse(arrays, "sources"), csr.sampled(matrix, HUB_LINKS, rng)),
        }
        if links.node_types is None:
            both_ways = (matrix + reverse).sign()
            shares = csr.scaled(csr.sampled(both_ways, HUB_LINKS, rng), rows=1 / _counts(both_ways).clip(1))
            self.products["common"] = (both_ways, shares)
        if links.node_types is None and not links.symmetric:
            self.products["reverse"] = (reverse, _identity(matrix))
        self.source_links = np.log1p(_counts(matrix), dtype=np.float32)
        self.target_links = np.log1p(_counts(reverse), dtype=np.float32)
        targets = links.of_type(1)
        self.features: tuple[str, ...] = FEATURES
        self.recency: recency.Recency | None = None
        if links.store.manifest.time:
            self.recency = recency.Recency(pairs, matrix.shape[0], links.symmetric, links.node_types is None)
            self.products |= self.recency.products
            self.features += recency.FEATURES
            # A node without links so far is in the store only because it gets some later, which must not leak.
            targets = targets[self.recency.has_appeared[targets]]
        self.popular = targets[np.argsort(-self.target_links[targets], kind="stable")]
        self.trending = self.recency.trending(self.popular) if self.recency else None
        #: For each rank, the factors of A's truncated SVD.
        self.factors = [
            tuple(torch.from_numpy(arrays[side][:, :rank].copy()) for side in ("left", "right")) for rank in RANKS
        ]
        self.target_lengths = [right.norm(dim=1).numpy() for _, right in self.factors]

    @staticmethod
    def of_store(store: Store) -> "LinkIndex":
        """Return the index of all of a store's edges. Its costly parts are computed once on each host."""
        links = Links(store)
        pairs = links.known()

        def build(folder: Path) -> None:
            for name, array in LinkIndex(links, pairs).arrays.items():
                np.save(folder / f"{name}.npy", array)

        return LinkIndex(links, pairs, cache.entry(store.manifest.fingerprint, "link-index", build))

    @cached_property
    def _work(self) -> torch.Tensor:
        """The approximate number of multiplications for each source."""
        products = [csr.multiplications(*factors) for factors in self.products.values()]
        return torch.stack(products).sum(0) + FROM_POPULAR * len(self.features)

    def blocks(self, sources: np.ndarray) -> Iterator["SourceBlock"]:
        """Yield the sources in blocks of bounded cost."""
        for part in split_by_cost(self._work[sources], csr.BLOCK_WORK):
            yield SourceBlock(self, sources[part])


class SourceBlock:
    """The rows of every product for some sources.

    A pattern is a sparse matrix with a row for each of these sources, and with entries at some of the targets.
    """

    def __init__(self, index: LinkIndex, sources: np.ndarray) -> None:
        self.index = index
        self.sources = sources
        loops = np.stack([np.arange(len(sources)), sources], 1)
        themselves = csr.from_pairs(loops, (len(sources), index.matrix.shape[1]))
        #: The pattern of the pairs that cannot be new links: existing links and self-loops.
        self.taken = index.matrix[sources] + themselves
        self.rows = {name: left[sources] @ right for name, (left, right) in index.products.items()}

    def candidates(self, count: int) -> csr_array:
        """Return a pattern with at least `count` new targets for each source, or with all that it has left."""
        pattern = csr.first_free(self.index.popular, max(count, FROM_POPULAR), self.taken)
        if self.index.trending is not None:
            pattern = pattern + csr.first_free(self.index.trending, FROM_POPULAR, self.taken)
        for rows in self.rows.values():
            pattern = pattern + csr.largest(rows, max(count, FROM_PRODUCT), self.taken)
        pattern.sort_indices()
        return pattern

    def features(self, pattern: csr_array) -> torch.Tensor:
        """Return the [entries, features] of a pattern's pairs. A pair's features do not depend on the other entries."""
        index = self.index
        row = csr.row_numbers(pattern)
        columns = [index.source_links[self.sources[row]], index.target_links[pattern.indices]]
        columns += self._of_products(PRODUCTS, pattern)
        ptr = torch.from_numpy(pattern.indptr).long()
        edges = SparsityPattern(ptr, torch.from_numpy(pattern.indices).long(), pattern.shape[1])
        for (left, right), lengths in zip(index.factors, index.target_lengths, strict=True):
            own = left[self.sources]
            entry = edge_dot(own, right, edges).numpy()
            cosine = entry / (own.norm(dim=1).numpy()[row] * lengths[pattern.indices] + SMOOTHING**2)
            columns += [np.arcsinh(LOW_RANK_SCALE * entry), cosine]
        if index.recency:
            columns += self._of_products(recency.PRODUCTS, pattern)
            columns += [*index.recency.activity[self.sources[row]].T, *index.recency.activity[pattern.indices].T]
        return torch.from_numpy(np.stack(columns).astype(np.float32, copy=False)).T

    def _of_products(self, names: tuple[str, ...], pattern: csr_array) -> list[np.ndarray]:
        row = csr.row_numbers(pattern)
        columns = []
        for name in names:
            rows = self.rows.get(name, csr_array(pattern.shape, dtype=np.float32))
            values = csr.values_at(rows, pattern)
            best = csr.largest(rows, 1, self.taken).sum(1)
            columns += [np.log(values + SMOOTHING), values / (np.maximum(best[row], values) + SMOOTHING)]
        return columns


def _counts(matrix: csr_array) -> np.ndarray:
    return np.diff(matrix.indptr)


def _identity(like: csr_array) -> csr_array:
    return eye_array(like.shape[0], dtype=np.float32, format="csr")


def _sparse(arrays: dict[str, np.ndarray], name: str) -> csr_array:
    ptr = arrays[f"{name}_indptr"]
    return csr_array((arrays[f"{name}_data"], arrays[f"{name}_indices"], ptr), (len(ptr) - 1, len(ptr) - 1))


def _costly_arrays(matrix: csr_array, reverse: csr_array) -> dict[str, np.ndarray]:
    from sklearn.utils.extmath import randomized_svd  # It takes a second to import.

    sources = _most_alike(matrix, reverse)
    targets = sources if reverse is matrix else _most_alike(reverse, matrix)
    parts = {"sources": sources, "targets": csr.largest(targets.T.tocsr(), ALIKE_SERVED)}
    arrays = {f"{name}_{part}": getattr(parts[name], part) for name in parts for part in ("data", "indices", "indptr")}
    left, values, right = randomized_svd(matrix, min(RANKS[-1], matrix.shape[0]), n_iter=SVD_ROUNDS, random_state=0)
    return arrays | {"left": left * values, "right": np.ascontiguousarray(right.T)}


def _most_alike(matrix: csr_array, reverse: csr_array) -> csr_array:
    """Return for each row the other rows with the highest cosine. A column with k entries has the weight 1 / √k."""
    rng = np.random.default_rng(keys.subkey("alike"))
    inverse_length = _counts(matrix).clip(1) ** -0.5
    first = csr.scaled(csr.sampled(matrix, FIRST_HOP, rng), rows=inverse_length)
    second = csr.scaled(csr.sampled(reverse, SECOND_HOP, rng), _counts(reverse).clip(1) ** -0.5, inverse_length)
    return csr.most_alike(first, second, ALIKE)
