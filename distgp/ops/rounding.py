"""Whether an array can be kept in 16 bits without losing what tells its rows apart."""

import torch
from torch.nn.functional import normalize

from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore

#: The rows are judged by this many random ones.
SAMPLE = 1024
#: The directions of two rows must typically differ by this many times the precision of the type.
MARGIN = 30


def survives_rounding(graph: Graph, rows: FeatureStore, dtype: torch.dtype) -> bool:
    """Return whether the rows' directions differ by much more than rounding to `dtype` would move them.

    They do not if all rows share one large part, such as a year among small features.
    """
    nodes = torch.randint(graph.nodes, (SAMPLE,), generator=keys.generator("rounding")).to(graph.device)
    sample = rows.take(nodes)
    directions = normalize(sample[sample.any(1)].double())
    return bool(directions.diff(dim=0).norm(dim=1).median() > MARGIN * torch.finfo(dtype).eps)
