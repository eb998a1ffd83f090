"""Graph tasks on a single graph: an item is the induced graph around a node, and goes by that node's id."""

import numpy as np
import torch

from distgp.errors import InputError
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.sampling.induced import SubgraphConfig, induced_nodes
from distgp.store.segments import locate, to_rows
from distgp.tasks.stored import StoredLabels

#: Of more labelled nodes than this, a random sample become centres.
MAX_SUBGRAPHS = 20_000


def majority_labels(graph: Graph, nodes: StoredLabels, seed: int) -> StoredLabels:
    """Each subgraph takes the commonest class of its labelled nodes, and the lowest of equally common ones.

    The subgraphs follow the default `SubgraphConfig` whatever the tuner reads, so all tuners get the same tasks.
    """
    if nodes.classes is None:
        raise InputError(
            f'{graph.store.location}: it is a single graph, and its node label "{nodes.name}" has no classes for '
            "subgraphs to take. Use --level node."
        )
    known, order = torch.tensor(nodes.items, device=graph.device).sort()
    classes, count = torch.tensor(nodes.labels, device=graph.device)[order], len(nodes.classes)
    centres = known[keys.bits(keys.subkey(seed, "subgraphs"), known).argsort()[:MAX_SUBGRAPHS]].sort().values
    labels = []
    for block in centres.split(1024):
        members, ptr = induced_nodes(graph.topology, block, SubgraphConfig(), seed)
        position, labelled = locate(members, known)
        votes = (to_rows(ptr, len(members)) * count + classes[position])[labelled]
        labels.append(torch.bincount(votes, minlength=len(block) * count).view(-1, count).cpu().numpy().argmax(1))
    return StoredLabels(nodes.name, nodes.classes, centres.cpu().numpy(), np.concatenate(labels))
