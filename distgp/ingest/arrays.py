"""Graphs that are arrays in this process."""

from dataclasses import dataclass, field
from typing import Any


# Its module, name and fields are hashed into a job's identity. If they change, unfinished stores do not resume.
@dataclass
class Arrays:
    """One graph, or a collection. Arrays may be mapped from disk: they are read a slice at a time.

    Labels are one array, a matrix with a column per task, or a mapping from names to arrays. None, NaN, a masked
    entry, and -1 among classes that count from 0, mean unlabelled.
    """

    #: Two rows of node numbers: sources and targets.
    edge_index: Any
    x: Any = None
    y: Any = None
    #: What users call the nodes; their numbers by default.
    ids: Any = None
    #: Each node's graph. `graph_y` and `group` have one entry per distinct graph, in sorted order.
    graph: Any = None
    graph_y: Any = None
    group: Any = None
    edge_weight: Any = None
    edge_x: Any = None
    edge_y: Any = None
    directed: bool = False
    nodes: int = 0
    source: str = "arrays"
    notes: list[str] = field(default_factory=list)
