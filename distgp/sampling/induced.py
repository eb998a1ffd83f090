"""Induced graphs: the nodes within some distance of a node or a pair (Sun et al., KDD 2023). Never padded."""

from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from distgp.config import Config
from distgp.sampling import keys
from distgp.store.graph_store import ALL, GraphStore, check_ids
from distgp.store.segments import split_by_cost, to_ptr

#: Where so few neighbours of each node already fill a graph, the others are never read.
FIRST_FANOUT = 8


class SubgraphConfig(Config):
    """How far an item's graph extends."""

    #: hops counts edges; weight takes an edge's weight as its length.
    distance: Literal["hops", "weight"] = "hops"
    radius: NonNegativeFloat = 2
    pair_radius: NonNegativeFloat = 2
    #: While a graph has fewer nodes than this, its radius grows by one, up to the `max_` one.
    min_nodes: int = Field(0, ge=0)
    max_radius: NonNegativeFloat = 5
    max_pair_radius: NonNegativeFloat = 3
    #: A larger graph keeps its targets and their nearest nodes, and a random choice of equally near ones.
    max_nodes: int = Field(100, ge=2, le=1 << 20)


def induced_nodes(topology: GraphStore, centres: Tensor, reach: SubgraphConfig, seed: int) -> tuple[Tensor, Tensor]:
    """The nodes around each of [n] nodes or [n, 2] pairs, ascending within each, and the [n + 1] offsets.

    An item's nodes follow from the seed and the item alone.
    """
    check_ids(centres, 0, len(topology.degree))
    ends = centres if centres.dim() == 2 else centres[:, None]
    block = min(2048, max(1, (1 << 24) // reach.max_nodes**2))
    found = [_Search(topology, part, reach, keys.subkey(seed, "induced")).run() for part in ends.split(block)]
    return torch.cat([nodes for nodes, _ in found]), to_ptr(torch.cat([counts for _, counts in found]))


class _Search:
    """Bellman-Ford from all items at once. A member is one number, item · size + node, so one sort serves all."""

    def __init__(self, topology: GraphStore, ends: Tensor, reach: SubgraphConfig, key: int) -> None:
        self.topology, self.ends, self.reach, self.key = topology, ends, reach, key
        self.size, self.hops = len(topology.degree), reach.distance == "hops"
        pair = ends.shape[1] == 2
        self.radius = reach.pair_radius if pair else reach.radius
        widest = max(self.radius, reach.max_pair_radius if pair else reach.max_radius)
        #: Each item's radius. It only shrinks, as nodes are found.
        self.limit = torch.full(
            (len(ends),), widest if reach.min_nodes > 1 else self.radius, device=ends.device
        ).float()
        self.members = (torch.arange(len(ends), device=ends.device)[:, None] * self.size + ends).unique()
        self.distance = torch.zeros(len(self.members), device=ends.device)

    def run(self) -> tuple[Tensor, Tensor]:
        """The nodes, and how many each item has."""
        fresh = torch.ones_like(self.members, dtype=torch.bool)
        while True:
            kept = self._kept()
            self.members, self.distance = self.members[kept], self.distance[kept]
            frontier = (fresh[kept] & (self.distance + self.hops <= self.limit[self.members // self.size])).nonzero()[
                :, 0
            ]
            if not len(frontier):
                return self.members % self.size, self._counts(self.members)
            reached, far = self._expand(frontier)
            members, place = torch.cat([self.members, reached]).unique(return_inverse=True)
            before = far.new_full(members.shape, torch.inf).index_copy(0, place[: len(self.members)], self.distance)
            self.distance = before.scatter_reduce(0, place[len(self.members) :], far, "amin")
            self.members, fresh = members, self.distance < before

    def _counts(self, members: Tensor) -> Tensor:
        return torch.bincount(members // self.size, minlength=len(self.ends))

    def _expand(self, frontier: Tensor) -> tuple[Tensor, Tensor]:
        degree = self.topology.degree[self.members[frontier] % self.size]
        if not self.hops:
            steps = [self._step(frontier[run], ALL) for run in split_by_cost(degree, 1 << 22)]
        else:
            steps = [self._step(frontier, FIRST_FANOUT)]
            short = self._counts(torch.cat([self.members, steps[0][0]]).unique()) < self.reach.max_nodes
            again = short[self.members[frontier] // self.size] & (degree > FIRST_FANOUT)
            steps.append(self._step(frontier[again], self.reach.max_nodes))
        return torch.cat([reached for reached, _ in steps]), torch.cat([far for _, far in steps])

    def _step(self, frontier: Tensor, fanout: int) -> tuple[Tensor, Tensor]:
        """The members one edge further that lie within their item's limit, and their distances."""
        members = self.members[frontier]
        found = self.topology.neighbours(members % self.size, fanout, self.key)
        row = found.rows()
        # No length is quite 0, so that the targets stay the nearest.
        length = 1 if self.hops or found.weight is None else found.weight.clamp(min=1e-30)
        item, far = (members // self.size)[row], self.distance[frontier][row] + length
        near = far <= self.limit[item]
        return (item * self.size + found.col)[near], far[near]

    def _kept(self) -> Tensor:
        """Shrink the limits to what has been found, and say which members stay."""
        reach, item, counts = self.reach, self.members // self.size, self._counts(self.members)
        if reach.min_nodes <= 1 and not (counts >= reach.max_nodes).any():
            return torch.ones_like(item, dtype=torch.bool)
        luck = keys.bits(self.key, self.members % self.size, *self.ends.sort(1).values[item].unbind(1)) >> 43
        # 11 bits of item, 31 of distance (floats order as their bits do) and 20 of luck.
        order = (item << 51 | self.distance.view(torch.int32).long() << 20 | luck).argsort(stable=True)
        first = to_ptr(counts)[:-1]

        def nth(n: int) -> Tensor:
            return torch.where(counts >= n, self.distance[order[first + counts.clamp(max=n) - 1]], torch.inf)

        grown = self.radius + (nth(max(1, reach.min_nodes)) - self.radius).clamp(min=0).ceil()
        self.limit = self.limit.minimum(grown).minimum(nth(reach.max_nodes))
        rank = torch.empty_like(order).index_copy(0, order, torch.arange(len(order), device=order.device)) - first[item]
        return (rank < reach.max_nodes) & (self.distance <= self.limit[item])
