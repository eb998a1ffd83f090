"""The block Lanczos method (Golub and Underwood, 1977) for the leading eigenvectors of M = (D + τ)^-½ A (D + τ)^-½.

Each step multiplies one narrow block of vectors by M, in one pass over the edges, and makes the result orthogonal to
all earlier blocks. Every vector x is kept as w = (D + τ)^-½ x. M x is then (D + τ)^-1 A w in that form, which needs no
factor for each edge.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from distgp.ops.derived import Workspace, neighbour_sums
from distgp.sampling.graph import Compute, Graph
from distgp.store.feature_store import FeatureStore

#: The vectors of one block. In 16 bits, a node's row is then one cache line. Of an eigenvalue that is repeated exactly,
#: the method finds at most this many vectors.
BLOCK = 32
#: A new direction with a smaller mean square is rounding noise, as in a tiny graph whose directions are all used up.
MIN_ENERGY = 1e-8


class RitzPairs(NamedTuple):
    """The best approximations of M's eigenvalues λ and eigenvectors u within a basis."""

    #: The [n] eigenvalues, in descending order.
    values: Tensor
    #: The [basis, n] coefficients of each u.
    vectors: Tensor
    #: The [BLOCK, n] coefficients of each M u − λ u in the newest block, which is not yet part of the basis.
    residuals: Tensor

    def first(self, count: int) -> "RitzPairs":
        return RitzPairs(self.values[:count], self.vectors[:, :count], self.residuals[:, :count])


class Lanczos:
    """An orthonormal basis that grows by one block with each step. Its vectors have a mean square of 1.

    Args:
        graph: The graph, whose edges count in both directions.
        workspace: Where the blocks are kept.
        tau: The τ of M.
        rough: Whether the blocks may be rounded to 16 bits.
    """

    def __init__(self, graph: Graph, workspace: Workspace, tau: float, rough: bool) -> None:
        self._graph = graph
        self._workspace = workspace
        self._tau = tau
        self._rough = rough
        self._blocks: list[FeatureStore] = []
        #: The inner products of all blocks with M times the basis, which is all blocks but the newest.
        self._projected = torch.zeros(0, 0, dtype=torch.float64)

    @property
    def size(self) -> int:
        """The number of vectors in the basis."""
        return self._projected.shape[1]

    def start(self, vectors: Compute, eigenvalues: Sequence[float] = ()) -> None:
        """Begin with `BLOCK` vectors. In a restart, they follow the Ritz vectors of the earlier `eigenvalues`."""
        kept = len(eigenvalues)
        if kept:
            self._append(kept, partial(_columns, vectors, slice(kept), self._tau))
        self._extend(partial(_columns, vectors, slice(kept, None), self._tau))
        self._projected = torch.eye(kept + BLOCK, kept) * torch.tensor(eigenvalues, dtype=torch.float64)

    def step(self) -> None:
        """Add a block.

        In exact arithmetic, the product of the newest block overlaps only the last two. Those overlaps are removed
        first, so that removing what rounding has left of all blocks is accurate.
        """
        latest = self._blocks[-2:]
        name = f"product {len(self._blocks)}"
        product = self._workspace.derive(name, BLOCK, partial(_times_matrix, self._blocks[-1], self._tau))
        overlaps = self._inner_products(latest, product)
        column = self._extend(_combination([*latest, product], _removing(overlaps)))
        self._workspace.discard(name)
        column[-BLOCK - len(overlaps) : -BLOCK] += overlaps
        self._projected = torch.cat([torch.cat([self._projected, torch.zeros(BLOCK, self.size)]), column], 1)

    def _extend(self, vectors: Compute) -> Tensor:
        """Append the block that the basis lacks to express these vectors. Return their coefficients in all blocks."""
        name = f"rest {len(self._blocks)}"
        rest = self._workspace.derive(name, BLOCK, vectors)
        overlaps = self._inner_products(self._blocks, rest)
        gram = self._inner_products([rest], rest, torch.float64)  # Its small eigenvalues matter too.
        energies, directions = torch.linalg.eigh(gram - overlaps.T @ overlaps)
        lengths = energies.where(energies > MIN_ENERGY, 0).sqrt()
        whiten = directions * torch.where(lengths > 0, 1 / lengths, 0) @ directions.T
        self._append(BLOCK, _combination([*self._blocks, rest], _removing(overlaps) @ whiten))
        self._workspace.discard(name)
        return torch.cat([overlaps, directions * lengths @ directions.T])

    def _inner_products(self, blocks: list[FeatureStore], w: FeatureStore, dtype: torch.dtype = torch.float) -> Tensor:
        """Return the [blocks' width, BLOCK] inner products of the blocks' vectors with those of `w`."""
        return self._graph.total(BLOCK, partial(_overlaps, blocks, w, self._tau, dtype))

    def _append(self, width: int, compute: Compute) -> None:
        self._blocks.append(self._workspace.derive(f"block {len(self._blocks)}", width, compute, self._rough))

    def ritz_pairs(self) -> RitzPairs:
        values, vectors = torch.linalg.eigh(self._projected[:-BLOCK], UPLO="U")
        vectors = vectors.flip(1)
        vectors *= vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()  # eigh leaves the sign open.
        return RitzPairs(values.flip(0), vectors, self._projected[-BLOCK:] @ vectors)

    def vectors(self, coefficients: Tensor) -> Compute:
        """Return the function that gives the vectors with these [basis + BLOCK, n] coefficients in all blocks."""
        return partial(_as_vectors, _combination(self._blocks, coefficients), self._tau)


def _degrees(graph: Graph, tau: float, start: int, stop: int) -> Tensor:
    """Return D + τ for a range of nodes, as [nodes, 1]."""
    return graph.undirected.strength[start:stop, None] + tau


def _columns(vectors: Compute, columns: slice, tau: float, graph: Graph, start: int, stop: int) -> Tensor:
    return vectors(graph, start, stop)[:, columns] * _degrees(graph, tau, start, stop).rsqrt()


def _as_vectors(w: Compute, tau: float, graph: Graph, start: int, stop: int) -> Tensor:
    return w(graph, start, stop).mul_(_degrees(graph, tau, start, stop).sqrt())


def _times_matrix(w: FeatureStore, tau: float, graph: Graph, start: int, stop: int) -> Tensor:
    return neighbour_sums(graph.undirected.span(start, stop), w).div_(_degrees(graph, tau, start, stop))


def _overlaps(
    blocks: Sequence[FeatureStore], w: FeatureStore, tau: float, dtype: torch.dtype, graph: Graph, start: int, stop: int
) -> Tensor:
    weighted = (w.span(start, stop) * (_degrees(graph, tau, start, stop) / graph.nodes)).to(dtype)
    return torch.cat([weighted[:0], *(block.span(start, stop).to(dtype).T @ weighted for block in blocks)])


def _removing(overlaps: Tensor) -> Tensor:
    """Return the coefficients, for some blocks and then a further one, that remove these overlaps from the last."""
    return torch.cat([-overlaps, torch.eye(BLOCK, dtype=overlaps.dtype)])


def _combination(blocks: Sequence[FeatureStore], coefficients: Tensor) -> Compute:
    """Return the function that multiplies the blocks, side by side, by [their width, n] coefficients."""
    return partial(_combined, list(blocks), coefficients.float())


def _combined(blocks: Sequence[FeatureStore], coefficients: Tensor, graph: Graph, start: int, stop: int) -> Tensor:
    rows = torch.zeros(stop - start, coefficients.shape[1], device=graph.device)
    for block, own in zip(blocks, coefficients.to(graph.device).split([one.width for one in blocks]), strict=True):
        rows.addmm_(block.span(start, stop), own)
    return rows
