"""Write one segment, and give the manifest that has it."""

from collections import Counter

import numpy as np

from distgp.config import Config
from distgp.formats.manifest import Manifest, Part, Revision, part_file
from distgp.ingest.append.compaction import compacted
from distgp.ingest.append.edges import EdgeAppender
from distgp.ingest.append.fit import LabelMap
from distgp.ingest.append.nodes import NodeAppender
from distgp.ingest.append.overlap import Overlap
from distgp.ingest.append.placing import Placement
from distgp.ingest.append.segment import SegmentWriter
from distgp.ingest.staged import StagedGraph
from distgp.ingest.steps import StepWorker
from distgp.store.reader import Store


class Growth(Config):
    #: None if nothing is new.
    manifest: Manifest | None
    #: Rows that the store had already, edges and links likewise, and stored edges that have got other values.
    known: int
    repeats: int
    changed: int
    #: Rows of edges that were left out because their pair is held out.
    held: int


def _with_room(manifest: Manifest, graph: StagedGraph, placement: Placement) -> Manifest:
    """With the new nodes in its last part. A typed graph's stand kind by kind in a part, so they need their own."""
    if not placement.nodes:
        return manifest
    *parts, last = manifest.parts
    history = manifest.history
    if manifest.tables or part_file("nodes", len(parts)) in manifest.files:
        parts.append(last)
        last = Part(nodes=0, edges=0)
        history = history and [*history, 0]
    parts.append(last.model_copy(update={"nodes": last.nodes + placement.nodes}))
    tables = []
    for table, given, rows in zip(manifest.tables, graph.tables, placement.kind_rows, strict=True):
        # A column that was blank so far may have got its type.
        tables.append(table.model_copy(update={"rows": [*table.rows, rows], "columns": given.columns}))
    return manifest.model_copy(update={"parts": parts, "history": history, "tables": tables})


def _counted(manifest: Manifest, counts: Counter[str], times: list[int], labels: LabelMap) -> Manifest:
    def grown(config: Config, **more: int) -> Config:
        return config.model_copy(update={name: getattr(config, name) + count for name, count in more.items()})

    parts = [
        grown(part, edges=counts[f"edges/{n}"], cut=counts[f"cut/{n}"], graphs=counts[f"graphs/{n}"])
        for n, part in enumerate(manifest.parts)
    ]
    update = {
        "parts": parts,
        "history": [rows + counts[f"history/{n}"] for n, rows in enumerate(manifest.history)],
        "relations": [grown(one, links=counts[f"relation/{n}"] // 2) for n, one in enumerate(manifest.relations)],
        "labels": {
            level: [grown(column, labelled=counts[f"{level}/label_{n}"]) for n, column in enumerate(columns)]
            for level, columns in labels.stored.items()
        },
    }
    if span := manifest.time:
        times = [*times, span.first, span.last]
        update["time"] = span.model_copy(update={"first": min(times), "last": max(times)})
    return manifest.model_copy(update=update)


def write_segment(
    worker: StepWorker, graph: StagedGraph, store: Store, placement: Placement, labels: LabelMap, overlap: Overlap
) -> Growth:
    """`graph` lists routed files as its slices."""
    before = store.manifest
    manifest = _with_room(before, graph, placement)
    counts: Counter[str] = Counter()
    times: list[int] = []
    with SegmentWriter(store, str(len(before.revisions) + 1)) as writer:
        shared = (worker, graph, placement, labels, writer, counts, times)
        NodeAppender(*shared).run()
        EdgeAppender(*shared, overlap, np.cumsum([0, *(part.nodes for part in manifest.parts)])).run()
    repeats = counts["repeats"] + counts["repeated links"] // 2
    growth = Growth(manifest=None, repeats=repeats, **{name: counts[name] for name in ("known", "changed", "held")})
    if not writer.rows:
        return growth
    counts[f"graphs/{len(manifest.parts) - 1}"] = writer.rows["graphs"]
    manifest = _counted(manifest, counts, times, labels).model_copy(
        update={
            "segments": [*before.segments, writer.segment],
            "revisions": [*before.revisions, Revision.of(before)],
            "files": before.files | writer.files(),
        }
    )
    return growth.model_copy(update={"manifest": compacted(Store(store.location, manifest)).with_fingerprint()})
