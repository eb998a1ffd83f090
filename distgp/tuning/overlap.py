"""What the edges alone say of a pair of nodes: how popular its ends are, and how far their neighbours overlap."""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from distgp.sampling import keys
from distgp.sampling.graph import Graph

#: Similarities read at most this many neighbours of a node; for item-to-item, in each of three hops.
FANOUT = 512
ITEM_FANOUT = 64
#: Added to a similarity before its log is taken.
SMOOTHING = 1e-3


def popularity_and_similarity(graph: Graph, pairs: Tensor) -> Tensor:
    """[pairs, 2]: the logs of the product of the ends' degrees, and of their similarity."""
    edges = graph.undirected
    degree = edges.degree.cpu().numpy().clip(1).astype(np.float32)
    fanout = ITEM_FANOUT if graph.manifest.kinds else FANOUT

    def rows(nodes: np.ndarray) -> scipy.sparse.csr_array:
        """Of the adjacency matrix."""
        found = edges.neighbours(torch.from_numpy(nodes).long().to(graph.device), fanout, keys.subkey("baseline"))
        parts = (np.ones(len(found.col), np.float32), found.col.cpu().numpy(), found.ptr.cpu().numpy())
        return scipy.sparse.csr_array(parts, (len(nodes), graph.nodes))

    src, dst = pairs.numpy().T
    sources, index = np.unique(src, return_inverse=True)
    own = rows(sources)
    if graph.manifest.kinds:  # the sum of the cosines between dst and the items that src has
        items = np.unique(own.indices)
        sharing = own[:, items].multiply(degree[items] ** -0.5) @ rows(items)
        similarity = sharing[index].multiply(rows(dst)).sum(1) * degree[dst] ** -0.5
    else:  # resource allocation (Zhou, Lü and Zhang, 2009)
        similarity = own[index].multiply(rows(dst)) @ (1 / degree)
    columns = [np.log(degree[src]) + np.log(degree[dst]), np.log(similarity + SMOOTHING)]
    return torch.from_numpy(np.stack(columns, 1)).float()
