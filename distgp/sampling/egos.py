"""The sets of nodes around a node or a pair."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.segments import locate
from distgp.sampling.topology import GraphStore, check_ids


def ego_nodes(
    topology: GraphStore, centres: Tensor, fanout: Sequence[int], key: int, keyed: bool = True
) -> tuple[Tensor, Tensor]:
    """The nodes that sampling reaches from each of the [n] nodes or [n, 2] pairs, centres included.

    Returns the nodes, distinct and ascending within each ego, and the [n + 1] offsets between egos.
    """
    size = len(topology.degree)
    check_ids(centres, 0, size)
    offsets = torch.arange(len(centres) + 1, device=centres.device) * size
    # A member is one number, ego · size + node, so that one sort serves all egos.
    members = frontier = (offsets[:-1, None] + (centres if centres.dim() == 2 else centres[:, None])).unique()
    for hop, limit in enumerate(fanout):
        nodes = frontier % size
        found = topology.neighbours(nodes, limit, keys.subkey(key, hop), keyed)
        reached = (frontier - nodes)[found.rows()] + found.col
        if hop + 1 < len(fanout):
            frontier = reached[~locate(reached, members)[1]].unique()
        members = torch.cat([members, reached]).unique()
    return members % size, torch.searchsorted(members, offsets)
