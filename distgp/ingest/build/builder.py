"""Turn staged slices into a finished store."""

from collections import Counter
from typing import Any, Literal

from distgp.errors import InputError
from distgp.formats.manifest import Manifest
from distgp.formats.schema import TimeRange
from distgp.ingest.build.layout import Layout, lay_out
from distgp.ingest.build.parts import WrittenPart, write_part
from distgp.ingest.build.shuffle import MIRRORED_NOTE, route
from distgp.ingest.staged import Labels, StagedGraph, StoreOptions
from distgp.ingest.steps import StepRunner
from distgp.ingest.taken import IngestedFiles
from distgp.io.output import Output
from distgp.log import counted
from distgp.store.degrees import DEGREE_FEATURES


def _notes(graph: StagedGraph, options: StoreOptions, counts: Counter[str], parts: int) -> list[str]:
    repeats = graph.edges - counts["given"] - counts["held"] - counts["twins"]
    repeated = "repeat an earlier edge" if graph.directed else "repeat or reverse an earlier edge"
    held = "each between nodes that were not linked before" if graph.is_relational else "in both directions"
    too_few = parts < (options.parts or 0)
    notes = [
        (graph.node_features is None, "No node features were given, so each node's features encode its degree."),
        (repeats and not graph.is_relational, f"Merged {repeats:,} of {graph.edges:,} edge rows, which {repeated}."),
        (graph.mirrored, MIRRORED_NOTE),
        (counts["conflicts"], f"Kept the first of differing labels on {counted(counts['conflicts'], 'edge')}."),
        (counts["loops"], f"Kept {counted(counts['loops'], 'self-loop')}."),
        (counts["held"], f"Held out {counted(counts['held'], 'edge')}, {held}."),
        (counts["twins"], f"Dropped {counted(counts['twins'], 'edge row')} between the ends of a held-out edge."),
        (too_few, f"Made {counted(parts, 'part')}, as there are no more nodes or graphs to share out."),
    ]
    return [*graph.notes, *(note for applies, note in notes if applies)]


def _relational_fields(
    graph: StagedGraph, layout: Layout, written: list[WrittenPart], counts: Counter[str]
) -> dict[str, Any]:
    times = [time for result in written for time in result.times]
    if graph.dated is not None and not times:
        raise InputError(f"{graph.source}: its columns of times are all blank. Fill them in, or leave the time out.")
    tables = zip(graph.tables, layout.kind_rows, strict=True)
    relations = enumerate(graph.relations)
    return {
        "tables": [table.model_copy(update={"rows": rows}) for table, rows in tables],
        "relations": [one.model_copy(update={"links": counts[f"relation/{number}"] // 2}) for number, one in relations],
        "history": [result.history for result in written],
        "time": None if graph.dated is None else TimeRange(first=min(times), last=max(times), dated=graph.dated),
    }


def build_store(
    steps: StepRunner,
    output: Output,
    graph: StagedGraph,
    options: StoreOptions,
    holds_out: bool = False,
    overlap: Literal["add", "replace"] | None = None,
) -> Manifest:
    """Lay out, shuffle and write the parts, then commit. `holds_out` says that slices mark edges as `held`."""
    holds_out = holds_out or options.hold_out > 0
    layout = steps.one(lay_out, graph, options)
    graph = route(steps, graph, layout, options)
    parts = range(len(layout.bounds) - 1)
    written = steps.map("Writing parts", write_part, parts, output.folder, graph, layout, options, holds_out)

    counts: Counter[str] = Counter()
    for result in written:
        counts.update(result.counts)
    if holds_out and not counts["held"] and graph.is_relational:
        raise InputError(f"{graph.source}: no new pair is linked after --hold-out-after. Choose an earlier time.")
    if holds_out and not counts["held"]:
        raise InputError(f"{graph.source}: --hold-out chose none of its {graph.edges:,} edges. Raise the fraction.")
    labels: Labels = {}
    for level, columns in graph.labels.items():
        for name, column in zip(graph.label_names(level), columns, strict=True):
            labels.setdefault(level, []).append(column.model_copy(update={"labelled": counts[f"{level}/{name}"]}))
    manifest = Manifest(
        **graph.model_dump(include={"source", "generated", "directed", "weighted", "grouped", "kinds", "reading"}),
        **(_relational_fields(graph, layout, written, counts) if graph.is_relational else {}),
        files={name: checksum for result in written for name, checksum in result.files.items()},
        notes=_notes(graph, options, counts, len(parts)),
        partitioner="graphs" if graph.graphs else options.partitioner,
        parts=[result.part for result in written],
        held_out=counts["held"],
        node_features=graph.node_features or DEGREE_FEATURES,
        edge_features=graph.edge_features,
        dtype=options.dtype,
        inputs=IngestedFiles().with_files(graph.inputs, graph.files),
        overlap=overlap,
        mirrored=graph.mirrored,
        labels=labels,
    ).with_fingerprint()
    output.commit(manifest)
    return manifest
