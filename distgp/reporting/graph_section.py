"""The report on a store: the graph and its partitions."""

import numpy as np

from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.blocks import Block, Picture, Section, Table, Tiles, clipped, notes
from distgp.reporting.embedding_map import within_reach
from distgp.store.decode import decode_csr
from distgp.store.manifest import Manifest
from distgp.store.reader import Store


def graph_section(store: Store) -> Section:
    manifest = store.manifest
    cut = sum(part.cut for part in manifest.parts) / max(manifest.edges, 1)
    tiles = {"graphs": f"{manifest.graphs:,}"} if manifest.graphs else {}
    tiles |= {
        "nodes": f"{manifest.nodes:,}",
        "directed edges" if manifest.directed else "edges, both ways": f"{manifest.edges:,}",
        "features": f"{manifest.node_features.width:,}",
        "parts": f"{len(manifest.parts):,}",
        "edges between parts": f"{cut:.1%}",
    }
    blocks: list[Block] = [Tiles(tiles), _partitions(manifest)]
    if manifest.graphs:
        sizes = store.table("graphs", ["size"])["size"].to_numpy()
        blocks.append(Picture("Graph sizes", charts.spread(sizes, "nodes", "graphs"), _range(sizes)))
    if within_reach(store):
        degrees = np.diff(decode_csr(store).ptr)
        caption = f"{_range(degrees)} Nodes without any: {(degrees == 0).sum():,}."
        blocks.append(Picture("Degrees", charts.spread(degrees, "edges into a node", "nodes"), caption))
    labels = [
        [clipped(c.name), level, "values" if c.classes is None else counted(len(c.classes), "class"), f"{c.labelled:,}"]
        for level, columns in manifest.labels.items()
        for c in columns
    ]
    if labels:
        blocks.append(Table("Stored labels", ["label", "level", "kind", "labelled"], labels, worded=(0, 1, 2)))
    source = f"{clipped(manifest.source or store.location.name)}{' (generated)' if manifest.generated else ''}"
    return Section("Graph", source, [*blocks, *notes(manifest.notes)])


def _range(values: np.ndarray) -> str:
    return f"From {values.min():,} to {values.max():,}, with a median of {np.median(values):,.0f}."


def _partitions(manifest: Manifest) -> Picture:
    parts, edges = manifest.parts, max(manifest.edges, 1)
    shares = {
        "nodes": [part.nodes / manifest.nodes for part in parts],
        "edges": [part.edges / edges for part in parts],
        "cut edges": [part.cut / edges for part in parts],
    }
    caption = "One part holds the whole graph."
    if len(parts) > 1:
        nodes, most = (len(parts) * max(shares[name]) for name in ("nodes", "edges"))
        caption = (
            f'By "{manifest.partitioner}". The largest parts have {nodes:.2f} times the mean nodes and {most:.2f} '
            "times the mean edges. A cut edge comes from another part."
        )
    return Picture("Partitions", charts.columns(shares, "part", "share of the graph", shares=True), caption)
