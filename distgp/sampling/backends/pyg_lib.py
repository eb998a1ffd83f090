"""Sample with pyg-lib, on the CPU."""

import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.sampling import backends, keys


def pick_edges(ptr: Tensor, col: Tensor, rows: Tensor, fanout: int, key: int) -> Tensor:
    """The positions of up to `fanout` edges of each row, row after row. `rows` must be in range, and may repeat.

    This is pyg-lib's one-hop sampler, whose columns may lie outside its rows, so a shard can use it on its own rows.
    """
    if not backends.has_pyg_lib():
        raise InputError(
            "This run samples with pyg-lib, which this host lacks. `distgp doctor` shows how to install it; "
            "or start again with --overwrite --set sampler=keyed."
        )
    with keys.seeded(key):
        _, edges, _ = torch.ops.pyg.dist_neighbor_sample(ptr, col, rows.to(col.dtype), fanout)
    return edges.long()
