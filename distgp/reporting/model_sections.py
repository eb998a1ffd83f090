"""The report's sections on a model and on a start: curves, settings, times, and a map of the embeddings."""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from distgp.formats.manifest import TableName
from distgp.formats.prompts import StartRecord
from distgp.formats.records import ModelRecord
from distgp.io.tensors import Tensors
from distgp.log import counted
from distgp.nn.features import FeatureMap, deviation, unit
from distgp.nn.inputs import FLOOR_INPUTS
from distgp.nn.model import Model
from distgp.ops.products import pool
from distgp.reporting import charts
from distgp.reporting.page import Element, HtmlTable, Listing, Note, Picture, Section, Tiles, formatted, quoted
from distgp.representation.context import ModelOnGraph
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.decode import is_decoded
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import concat_ranges, to_ptr
from distgp.store.reader import Store
from distgp.tuning.scores import shown, title

Lines = Sequence[Mapping[str, float]]

#: The logged values that get a chart of their own, each with its title and its caption.
OWN_CHARTS = {
    "loss": ("Loss", "Over the global batch. Long curves are smoothed, with the logged values faint behind."),
    "steps_per_second": ("Throughput", "Steps over the whole global batch, by the wall clock."),
    "drop_ratio": ("Drop ratio", "The share of edges that the learned augmenter drops. Near 0 or 1 it has collapsed."),
    "cluster_accuracy": (
        "Cluster accuracy",
        "Few-shot accuracy on clusters of the starting embeddings. The model is the last step near its best.",
    ),
    "code_usage": ("Code usage", "The share of the vocabulary that is in use."),
    "perplexity": ("Code perplexity", "How many codes, used equally, would spread as widely as these do."),
}
#: The most curves of other logged values, which share one chart.
MAX_CURVES = 8
#: The number of items on the map of the embeddings. They are a sample, so the map's cost does not grow with the graph.
POINTS = 1000
#: The most nodes that represent one graph of a collection.
NODES_PER_GRAPH = 24
#: The most leaves of one node's tree, and the most neighbours per hop.
LEAVES = 200
FANOUT = 10
#: The largest store that the report decodes into the host cache, and the most bytes that it reads for labels.
READ_BYTES = 2 << 30
#: t-SNE runs on this many principal components. With too few distinct points, the first two components are the map.
COMPONENTS = 32
MIN_DISTINCT = 30


def _curves(lines: Lines, names: Sequence[str]) -> dict[str, list[tuple[float, float]]]:
    return {title(name): [(line["step"], line[name]) for line in lines if name in line] for name in names}


def curve_pictures(lines: Lines) -> list[Element]:
    """Return charts of the loss, the throughput, the method's own values, and anything else that was logged."""
    names = [name for name in dict.fromkeys(n for line in lines for n in line) if not name.startswith("seconds_")]
    pictures: list[Element] = []
    for name, (heading, caption) in OWN_CHARTS.items():
        if name in names:
            label = "steps a second" if name == "steps_per_second" else title(name)
            image = charts.curves(_curves(lines, [name]), label, from_zero=name != "loss")
            pictures.append(Picture(heading, image, caption))
    if others := [name for name in names if name not in {"step", *OWN_CHARTS}][:MAX_CURVES]:
        image = charts.curves(_curves(lines, others), title(others[0]) if len(others) == 1 else "value")
        pictures.append(Picture("Also logged", image, "The method's further values, such as the terms of its loss."))
    return pictures


def duration(seconds: float) -> str:
    if seconds < 2 * 60:
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"


def time_picture(heading: str, seconds: Mapping[str, float], caption: str) -> list[Element]:
    if not (total := sum(seconds.values())):
        return []
    texts = [f"{duration(spent)} ({spent / total:.0%})" for spent in seconds.values()]
    return [Picture(heading, charts.bars(list(seconds), list(seconds.values()), texts), caption)]


def model_pictures(tensors: Tensors) -> list[Element]:
    """Return a chart of how often each code of GFT's vocabulary was chosen, if the model has a vocabulary."""
    counts = next((tensor for name, tensor in tensors.items() if name.endswith("code_counts")), None)
    if counts is None or not counts.sum() > 0:
        return []
    heads = counts.reshape(-1, counts.shape[-1]).double()
    shares = (heads / heads.sum(1, keepdim=True).clamp(min=1e-12)).sort(descending=True).values
    series = {f"head {number}": row.tolist() for number, row in enumerate(shares[: len(charts.COLOURS)])}
    image = charts.grouped_bars(series, "code, commonest first", "share of choices", shares=True)
    caption = f"{int((heads > 0).sum()):,} of {counted(heads.numel(), 'code')} were chosen."
    return [Picture("Vocabulary", image, caption)]


def pretraining_section(record: ModelRecord, lines: Lines, pictures: Sequence[Element]) -> Section:
    """Return the section on a model, given its logged `lines` and the `pictures` that are made from its weights."""
    tiles = {title(name): formatted(record.schedule.get(name)) for name in ("steps", "batch_size")}
    if lines and "loss" in lines[-1]:
        tiles["final loss"] = formatted(lines[-1]["loss"])
    if rates := [line["steps_per_second"] for line in lines if "steps_per_second" in line]:
        tiles["steps a second, median"] = f"{statistics.median(rates):,.1f}"
    tiles["training time"] = duration(sum(record.seconds.values()))
    caption = "The first worker's time drawing batches, getting their features, computing and waiting for the others."
    missing = "No curves: metrics.jsonl is missing or empty." if record.seconds else "The encoder is untrained."
    inputs = {"fanout": record.fanout, "svd": record.svd or "off", "inputs": record.inputs}
    elements = [
        Tiles(tiles),
        *(curve_pictures(lines) or [Note(missing)]),
        *time_picture("Where the time went", record.seconds, caption),
        *pictures,
        Listing(record.options | record.encoder | inputs | record.schedule),
    ]
    encoder = f"{record.encoder.get('encoder')}, {len(record.fanout)} × {record.encoder.get('hidden')}"
    sources = formatted([store.source or store.path for store in record.stores])
    workers = counted(record.workers, f"{record.device} worker")
    return Section("Pretraining", f"{record.method} · {encoder} · {workers} · {sources}", elements)


def meta_section(record: StartRecord, lines: Lines) -> Section:
    rows = [[title(name), shown(name, spread)] for name, spread in record.summary.items()]
    table = [HtmlTable("", ["", "mean ± standard deviation"], rows)] if rows else []
    elements = [*table, *curve_pictures(lines), Listing(record.options | record.schedule)]
    return Section("Meta-learning", f"a start for {record.method}", elements)


def fits_cache(store: Store) -> bool:
    """Return whether the store is already in this host's cache, or is cheap to put there."""
    return is_decoded(store) or store.manifest.decoded_bytes <= min(READ_BYTES, psutil.virtual_memory().available / 2)


class _MappedFeatures(FeatureStore):
    """The encoder's input, computed for just the rows that are asked for."""

    def __init__(self, features: FeatureStore, mapping: FeatureMap) -> None:
        super().__init__(features.fingerprint, mapping.width(features.width))
        self.features = features
        self.mapping = mapping

    def take(self, ids: Tensor) -> Tensor:
        return self.mapping(self.features.take(ids))


@torch.no_grad()
def sampled_embeddings(model: Model, graph: Graph, items: Tensor, of_graphs: bool) -> Tensor:
    """Return the [items, width] embeddings from sampled trees. A graph gets the mean over evenly spaced nodes."""
    if model.record.layout:
        return ModelOnGraph(model, graph, "node", graph.device).embeddings.take(items)
    mapping = model.adapted(graph).input_map(graph.manifest.node_features)
    assert mapping is not None
    if mapping.kind in FLOOR_INPUTS or mapping.structure_width:
        keep = ModelOnGraph(model, graph, "node", graph.device).keep
        x = mapping.rows(graph, keep, model.structure_for(graph.manifest))
    else:
        x = _MappedFeatures(graph.features, mapping.features)
    most = min(FANOUT, max(2, int(LEAVES ** (1 / len(model.record.fanout)))))
    fanout = [most if limit < 0 else min(limit, most) for limit in model.record.fanout]
    sampler = Sampler(graph, x, fanout, graph.device)
    encoder = model.encoder()
    nodes = items
    counts = torch.ones_like(items)
    if of_graphs:
        sizes = graph.graph_ptr.diff()[items]
        counts = sizes.clamp(max=NODES_PER_GRAPH)
        owner = torch.repeat_interleave(counts)
        positions = concat_ranges(torch.zeros_like(counts), counts)
        nodes = graph.graph_ptr[items][owner] + positions * sizes[owner] // counts[owner]
    batches = nodes.split(max(1, 8 * graph.SPAN_VALUES // (LEAVES * max(graph.features.width, encoder.width))))
    return pool(torch.cat([encoder(sampler.trees(roots, 0)) for roots in batches]), to_ptr(counts), "mean")


def sample_items(store: Store, of_graphs: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a sorted sample of nodes or graphs, and each one's first stored label or NaN.

    Of a large store, only every n-th part is read.
    """
    manifest = store.manifest
    table: TableName = "graphs" if of_graphs else "nodes"
    counts = np.array([getattr(part, table) for part in manifest.parts])
    parts = np.flatnonzero(counts)
    size = sum(manifest.files[name].bytes for name in manifest.part_files(table, parts))
    parts = parts[:: size // READ_BYTES + 1]
    ends = counts[parts].cumsum()
    rows = np.sort(np.random.default_rng(0).choice(ends[-1], min(POINTS, ends[-1]), replace=False))
    labels = np.full(len(rows), np.nan)
    first = 0
    if manifest.labels.get("graph" if of_graphs else "node"):
        for batch in store.batches(table, ["label_0"], parts.tolist()):
            here = slice(*rows.searchsorted([first, first + len(batch)]))
            labels[here] = batch["label_0"].take(rows[here] - first).to_numpy(zero_copy_only=False)
            first += len(batch)
    skipped = counts.cumsum()[parts] - ends
    return rows + skipped[ends.searchsorted(rows, "right")], labels


def project_2d(z: Tensor) -> np.ndarray:
    """Return the [items, 2] t-SNE projection of embeddings, based on their cosines after centring."""
    from sklearn.manifold import TSNE

    z = unit(deviation(z, z.mean(0)))
    principal = torch.nn.functional.pad(z @ torch.linalg.svd(z, full_matrices=False).Vh[:COMPONENTS].T, (0, 1))
    if len(principal.round(decimals=3).unique(dim=0)) < MIN_DISTINCT:
        return principal[:, :2].numpy()
    start = (1e-4 * principal[:, :2] / principal[:, 0].std()).numpy()
    tsne = TSNE(perplexity=min(25, len(z) / 5), max_iter=350, angle=0.8, init=start, random_state=0)
    return tsne.fit_transform(principal.numpy())


def embedding_map(model: Model, store: Store, of_graphs: bool) -> Element:
    """Return a 2-D map of a model's embeddings on a store, or a note on why there is none."""
    manifest = store.manifest
    if not fits_cache(store):
        return Note(
            f"No map of the embeddings: the store takes {manifest.decoded_bytes / 1e9:.1f} GB and is not in this "
            "host's cache. Run `distgp report` on a host that has trained on it with local placement."
        )
    items, labels = sample_items(store, of_graphs)
    z = sampled_embeddings(model, LocalGraph(store), torch.from_numpy(items), of_graphs)
    if not z.isfinite().all():
        return Note("No map of the embeddings: some of them are not finite.", warning=True)
    column = next(iter(manifest.labels.get("graph" if of_graphs else "node", [])), None)
    total = counted(manifest.graphs, "graph") if of_graphs else counted(manifest.nodes, "node")
    colour = f", coloured by the stored label {quoted(column.name)}" if column else ""
    caption = f"{len(items):,} of {total}{colour}. Near points have like embeddings; the axes mean nothing."
    image = charts.scatter(project_2d(z), labels, column.classes if column else None)
    return Picture("Map of the embeddings", image, caption)
