"""Sample with pyg-lib, on the CPU."""

import numpy as np
import torch
from torch import Tensor

from distgp.errors import InputError
from distgp.sampling import backends, keys
from distgp.store.graph_store import to_ptr


def pick_edges(starts: Tensor, degrees: Tensor, col: Tensor, fanout: int, key: int) -> Tensor:
    """The positions in `col` of up to `fanout` edges of each row, row after row.

    pyg-lib's one-hop sampler waits for memory at each row and edge of a large CSR. So it is given these rows alone,
    laid end to end, and its picks are moved back. The columns that it reports are ignored.
    """
    if not backends.has_pyg_lib():
        raise InputError(
            "This run samples with pyg-lib, which this host lacks. `distgp doctor` shows how to install it; "
            "or start again with --overwrite --set sampler=keyed."
        )
    ptr = to_ptr(degrees)
    if ptr[-1] > len(col):  # rows repeat. Zeros that are only read take no memory.
        col = torch.from_numpy(np.zeros(int(ptr[-1]), np.int64))
    rows = torch.arange(len(degrees), dtype=col.dtype)
    with keys.seeded(key):
        _, edges, _ = torch.ops.pyg.dist_neighbor_sample(ptr.to(col.dtype), col, rows, fanout)
    return (starts - ptr[:-1]).repeat_interleave(degrees.clamp(max=fanout), output_size=len(edges)).add_(edges)
