"""A 2-D map of a model's embeddings, from a sample whose cost does not grow with the graph."""

import numpy as np
import psutil
import torch
from torch import Tensor

from distgp.formats.manifest import TableName
from distgp.log import counted
from distgp.nn.features import FeatureMap, deviation, unit
from distgp.nn.inputs import FLOOR_INPUTS
from distgp.nn.model import Model
from distgp.ops.products import pool
from distgp.reporting import charts
from distgp.reporting.page import Element, Note, Picture, quoted
from distgp.representation.context import ModelOnGraph
from distgp.sampling.graph import Graph, LocalGraph
from distgp.sampling.sampler import Sampler
from distgp.store.decode import is_decoded
from distgp.store.feature_store import FeatureStore
from distgp.store.graph_store import concat_ranges, to_ptr
from distgp.store.reader import Store

POINTS = 1000
#: At most this many of its nodes stand in for a graph of a collection.
NODES_PER_GRAPH = 24
#: The most leaves of one node's tree, and the most neighbours per hop.
LEAVES = 200
FANOUT = 10
#: The report decodes no larger store into the host cache, and reads no more than this for labels.
READ_BYTES = 2 << 30
#: t-SNE runs on so many principal components. With fewer distinct points than this, the first two are the map.
COMPONENTS = 32
MIN_DISTINCT = 30


def fits_cache(store: Store) -> bool:
    """Whether the store is in this host's cache already, or is cheap to put there."""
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
    """[items, width], through sampled trees. A graph's vector is the mean over evenly spaced nodes of it."""
    if model.record.layout:
        return ModelOnGraph(model, graph, "node", graph.device).embeddings.take(items)
    mapping = model.adapted(graph).input_map(graph.manifest.node_features)
    assert mapping is not None
    reads_edges = mapping.kind in FLOOR_INPUTS
    x = mapping.rows(graph) if reads_edges else _MappedFeatures(graph.features, mapping.features)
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
    """Ascending nodes or graphs, and the first stored label of each or NaN. A large store gives every n-th part."""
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
    """[items, 2] by t-SNE on the cosines of centred embeddings."""
    from sklearn.manifold import TSNE

    z = unit(deviation(z, z.mean(0)))
    principal = torch.nn.functional.pad(z @ torch.linalg.svd(z, full_matrices=False).Vh[:COMPONENTS].T, (0, 1))
    if len(principal.round(decimals=3).unique(dim=0)) < MIN_DISTINCT:
        return principal[:, :2].numpy()
    start = (1e-4 * principal[:, :2] / principal[:, 0].std()).numpy()
    tsne = TSNE(perplexity=min(25, len(z) / 5), max_iter=350, angle=0.8, init=start, random_state=0)
    return tsne.fit_transform(principal.numpy())


def embedding_map(model: Model, store: Store, of_graphs: bool) -> Element:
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
