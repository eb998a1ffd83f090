"""All that is fitted on a typed or timed graph without labels: each kind's and relation's map, and the time scales.

Its tensors are `kind.K.*` and `relation.R.*`, those of a `RowMap`; `scales.E`, in microseconds, for each edge type
that can reach many rows and has times; and `aged`, which says for each kind whether its rows have times.
"""

import numpy as np
import torch

from distgp.formats.schema import NO_TIME, Column, edge_types
from distgp.io.tensors import Tensors, prefixed
from distgp.nn.relational.rows import fit_row_map
from distgp.sampling.graph import Graph
from distgp.sampling.moments import draw_nodes
from distgp.store.history import History

#: Of each kind, so many nodes are drawn; of very wide ones, so many values.
SAMPLE_NODES = 8192
SAMPLE_VALUES = 1 << 24
#: So many nodes show how their links lie in time, each by so many links.
TIMED_NODES, TIMED_LINKS = 2048, 128
SCALES = 4
#: The longest scale is between so many times the shortest.
MIN_RANGE, MAX_RANGE = 16, 512


def kind_columns(graph: Graph, kind: int) -> list[Column]:
    """Those of `Graph.columns`."""
    manifest = graph.manifest
    if manifest.tables:
        return manifest.tables[kind].columns
    space = manifest.node_features
    return [] if space.origin == "degree" else [Column(name="x", type="vector", width=space.width)]


def _time_scales(links: History, until: int) -> np.ndarray | None:
    """From about the gap between a node's links, to about the time over which a long-lived node has had them."""
    has_time = links.time != NO_TIME
    if not has_time.any():
        return None
    owners = links.owners()[has_time]
    times = links.time[has_time]
    are_next = (owners[1:] == owners[:-1]) & (links.weight[has_time][1:] == 1)
    gaps = (times[:-1] - times[1:])[are_next]
    firsts = np.flatnonzero(np.r_[True, owners[1:] != owners[:-1]])
    spans = times[firsts] - np.minimum.reduceat(times, firsts)
    if not gaps.any():  # each node's links came at once
        longest = max(float(until - times.min()), MAX_RANGE)
        return np.geomspace(longest / MAX_RANGE, longest, SCALES)
    shortest = 2 * np.quantile(gaps[gaps > 0], 0.25)
    longest = max(np.quantile(spans[spans > 0], 0.9), MIN_RANGE * shortest)
    return np.geomspace(max(shortest, longest / MAX_RANGE), longest, SCALES)


def fit_inputs(graph: Graph, until: int) -> Tensors:
    """From the rows up to that time alone."""
    manifest = graph.manifest
    drawn = []
    for kind in range(len(manifest.tables) or 1):
        width = sum(column.width for column in kind_columns(graph, kind))
        drawn.append(draw_nodes(graph, kind, until, min(SAMPLE_NODES, SAMPLE_VALUES // (width + 1))))
    met = [[(nodes, np.full(len(nodes), until))] for nodes in drawn]
    tensors: Tensors = {}
    for step in edge_types(manifest.relations):
        nodes = drawn[step.start][: len(drawn[step.end]) * 8 + TIMED_NODES if step.to_one else TIMED_NODES]
        links = graph.history.up_to(nodes, np.full(len(nodes), until), step.number, TIMED_LINKS)
        if step.to_one:
            met[step.end].append((links.src, np.where(links.time == NO_TIME, until, links.time)))
        elif (scales := _time_scales(links, until)) is not None:
            tensors[f"scales.{step.number}"] = torch.from_numpy(scales)
        if step.number % 2 == 0:
            columns = [Column(name="x", type="vector", width=step.width)] if step.width else []
            values = links.values[:, : step.width]
            mapping = fit_row_map(columns, values, np.arange(len(values)), links.time, dated=False)
            tensors |= prefixed(f"relation.{step.relation}", mapping.tensors)
    for kind, samples in enumerate(met):
        nodes, times = map(np.concatenate, zip(*samples, strict=True))
        stored = graph.columns(kind, nodes)
        dated = bool(manifest.time and manifest.time.dated)
        mapping = fit_row_map(kind_columns(graph, kind), stored, graph.node_hashes[nodes], times, dated)
        tensors |= prefixed(f"kind.{kind}", mapping.tensors)
    tensors["aged"] = torch.tensor([bool((graph.node_times[nodes] != NO_TIME).any()) for nodes in drawn])
    return tensors
