"""Sample by hashing a key with each node's id, on any device. On a CPU a Numba kernel gives the same edges faster."""

import torch
from torch import Tensor

from distgp.sampling import backends, keys
from distgp.store.graph_store import concat_ranges, to_ptr


def pick_slots(degrees: Tensor, nodes: Tensor, fanout: int, key: keys.Key) -> Tensor:
    """[..., fanout] positions within each node's row, by Floyd's algorithm. Ignore slots past the degree."""
    slots = torch.arange(fanout, device=nodes.device)
    last = (degrees[..., None] - fanout).clamp(min=0) + slots
    chosen = keys.bits(key, nodes[..., None], slots) % (last + 1)
    for slot in range(1, fanout):
        taken = (chosen[..., :slot] == chosen[..., slot, None]).any(-1)
        chosen[..., slot] = torch.where(taken, last[..., slot], chosen[..., slot])
    return torch.where(degrees[..., None] > fanout, chosen, slots)


def pick_edges(starts: Tensor, degrees: Tensor, nodes: Tensor, fanout: int, key: int) -> Tensor:
    """The positions of up to `fanout` edges of each node, whose rows begin at `starts`, row after row."""
    counts = degrees.clamp(max=fanout)
    ptr = to_ptr(counts)
    if compiled := backends.kernels(nodes):
        arrays = (tensor.contiguous().numpy() for tensor in (starts, degrees, nodes.long(), ptr))
        return torch.from_numpy(compiled.pick_edges(*arrays, key))
    edges = concat_ranges(starts, counts)
    crowded = (degrees > fanout).nonzero().flatten()
    if len(crowded):
        places = ptr[crowded, None] + torch.arange(fanout, device=nodes.device)
        edges[places] = starts[crowded, None] + pick_slots(degrees[crowded], nodes[crowded], fanout, key)
    return edges
