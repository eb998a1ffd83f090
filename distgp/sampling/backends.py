"""Choose up to `fanout` edges per node, uniformly and without replacement. All back ends give this one distribution.

pyg-lib draws from a generator, so a node's sample depends on the rest of its batch. The torch back end is keyed: a
node's sample follows from the key and the node alone. On a CPU it runs as a Numba kernel with the same results.
"""

import importlib
import threading
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.segments import ranges, to_ptr

_generator_lock = threading.Lock()


@cache
def _optional(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):  # OSError: a native library built for another torch
        return None


def kernels(tensor: Tensor) -> ModuleType | None:
    """The compiled kernels, if they can work on `tensor`."""
    return _optional("distgp.sampling.kernels") if tensor.is_cpu else None


def has_pyg_lib() -> bool:
    return _optional("pyg_lib") is not None and hasattr(torch.ops.pyg, "dist_neighbor_sample")


def pick_with_pyg_lib(ptr: Tensor, col: Tensor, rows: Tensor, fanout: int, key: int) -> Tensor:
    """The chosen edges' positions, row after row. `rows` must be in range. In this call they may repeat."""
    generator = torch.default_generator  # pyg-lib takes no other
    with _generator_lock:
        state = generator.get_state()
        generator.manual_seed(key)
        try:
            return torch.ops.pyg.dist_neighbor_sample(ptr, col, rows.to(col.dtype), fanout)[1].long()
        finally:
            generator.set_state(state)


def pick_slots(degrees: Tensor, nodes: Tensor, fanout: int, key: int) -> Tensor:
    """[nodes, fanout] positions within each node's row, by Floyd's algorithm. Ignore slots past the degree."""
    slots = torch.arange(fanout, device=nodes.device)
    last = (degrees[:, None] - fanout).clamp(min=0) + slots
    chosen = keys.bits(key, nodes[:, None], slots) % (last + 1)
    for slot in range(1, fanout):
        taken = (chosen[:, :slot] == chosen[:, slot, None]).any(1)
        chosen[:, slot] = torch.where(taken, last[:, slot], chosen[:, slot])
    return torch.where(degrees[:, None] > fanout, chosen, slots)


def pick_with_torch(starts: Tensor, degrees: Tensor, nodes: Tensor, fanout: int, key: int) -> Tensor:
    """The chosen edges' positions, row after row."""
    counts = degrees.clamp(max=fanout)
    edges = ranges(starts, counts)
    crowded = (degrees > fanout).nonzero().flatten()
    if len(crowded):
        places = to_ptr(counts)[crowded, None] + torch.arange(fanout, device=nodes.device)
        edges[places] = starts[crowded, None] + pick_slots(degrees[crowded], nodes[crowded], fanout, key)
    return edges
