"""The report's section on a store, which describes the graph and its partitions."""

import numpy as np

from distgp.formats.manifest import Manifest
from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.model_sections import fits_cache
from distgp.reporting.page import Cell, Element, HtmlTable, Note, Picture, Section, Tiles, clipped, notes
from distgp.store.decode import decode_csr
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
    elements: list[Element] = [Tiles(tiles), _partitions(manifest)]
    if span := manifest.time:
        elements.append(Note(f"Its rows run from {span.show(span.first)} to {span.show(span.last)}."))
    if manifest.tables:
        elements.append(_tables(manifest))
    if manifest.graphs:
        sizes = store.table("graphs", ["size"])["size"].to_numpy()
        elements.append(Picture("Graph sizes", charts.log_histogram(sizes, "nodes", "graphs"), _range(sizes)))
    if fits_cache(store):
        degrees = np.diff(decode_csr(store).ptr)
        caption = f"{_range(degrees)} Nodes without any: {(degrees == 0).sum():,}."
        elements.append(Picture("Degrees", charts.log_histogram(degrees, "edges into a node", "nodes"), caption))
    labels = [
        [clipped(c.name), level, "values" if c.classes is None else counted(len(c.classes), "class"), f"{c.labelled:,}"]
        for level, columns in manifest.labels.items()
        for c in columns
    ]
    if labels:
        elements.append(
            HtmlTable("Stored labels", ["label", "level", "kind", "labelled"], labels, text_columns=(0, 1, 2))
        )
    source = clipped(manifest.source or store.location.name) + (" (generated)" if manifest.generated else "")
    return Section("Graph", source, [*elements, *notes(manifest.notes)])


def _tables(manifest: Manifest) -> HtmlTable:
    rows: list[list[str | Cell]] = []
    for kind, table in enumerate(manifest.tables):
        links = [f"{one.name} → {manifest.tables[one.target].name}" for one in manifest.relations if one.source == kind]
        rows.append(
            [clipped(table.name), clipped(table.time or ""), ", ".join(map(clipped, links)), f"{sum(table.rows):,}"]
        )
    return HtmlTable("Tables", ["table", "time", "links", "rows"], rows, text_columns=(0, 1, 2))


def _range(values: np.ndarray) -> str:
    return f"From {values.min():,} to {values.max():,}, with a median of {np.median(values):,.0f}."


def _partitions(manifest: Manifest) -> Picture:
    parts = manifest.parts
    edges = max(manifest.edges, 1)
    shares = {
        "nodes": [part.nodes / manifest.nodes for part in parts],
        "edges": [part.edges / edges for part in parts],
        "cut edges": [part.cut / edges for part in parts],
    }
    caption = "One part holds the whole graph."
    if len(parts) > 1:
        largest = {name: len(parts) * max(values) for name, values in shares.items()}
        caption = (
            f'By "{manifest.partitioner}". The largest parts have {largest["nodes"]:.2f} times the mean nodes and '
            f"{largest['edges']:.2f} times the mean edges. A cut edge comes from another part."
        )
    return Picture("Partitions", charts.grouped_bars(shares, "part", "share of the graph", shares=True), caption)
