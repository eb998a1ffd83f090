"""The vectors of a whole graph. Each is computed once for every graph of the store, and is shared by all tasks."""

from collections.abc import Iterator
from functools import cached_property, lru_cache, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from distgp.config import digest
from distgp.errors import InputError
from distgp.nn.features import signed_log
from distgp.nn.inference import embedded_rows, pool_graphs
from distgp.nn.inputs import MAX_DEGREE
from distgp.ops.derived import MappedRows
from distgp.representation import molecules
from distgp.representation.statistics import Kernel, Rows, Statistics, Vectors, gaussian, laplacian, tanimoto
from distgp.sampling.graph import Graph
from distgp.store.cache import cached_array, has_entry
from distgp.tasks.items import Items

#: The vectors of this many graphs are computed at once.
BLOCK = 2048
#: The dimensions that are kept of a kernel. The kernel on substructures needs more than the others.
WIDTH = 128
FINGERPRINT_WIDTH = 256
#: Trees are given tables of at most this many columns.
MAX_COLUMNS = 256


def graph_summaries(graph: Graph, graphs: Tensor) -> Tensor:
    """Return the signed log1p of each graph's summed features and one-hot degrees, and of its node and edge counts."""

    def degree_counts(graph: Graph, start: int, stop: int) -> Tensor:
        degree = graph.topology.degree[start:stop].long()
        degrees = one_hot(degree.clamp(max=MAX_DEGREE), MAX_DEGREE + 1)
        return torch.column_stack([degrees, torch.ones_like(degree), degree]).float()

    arrays = (graph.features, graph.derive("degree counts", MAX_DEGREE + 3, degree_counts))
    return signed_log(torch.cat([pool_graphs(graph, rows, graphs.to(graph.device)) for rows in arrays], 1))


class Graphs:
    """What all vectors of graphs are built from. Molecules are described by RDKit, where that is installed."""

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics
        self.context = statistics.context
        self.graph = self.context.graph
        usable = molecules.holds_molecules(self.graph.manifest) and molecules.has_rdkit()
        self.uses_rdkit = bool(statistics.fitted("rdkit", lambda: torch.tensor(usable)))
        if self.uses_rdkit and not usable:
            raise InputError("These prompts read molecules' fingerprints, which needs RDKit. Run `pip install rdkit`.")
        # Several vectors ask for the same molecules in turn.
        self._describe = lru_cache(1)(lambda graphs: molecules.describe_some(self.graph, graphs))

    def notes(self) -> list[str]:
        """Return what the user is told of the vectors."""
        if molecules.holds_molecules(self.graph.manifest) and not self.uses_rdkit:
            return ["Warning: RDKit is not installed, so auto goes without fingerprints. Run `pip install rdkit`."]
        return []

    def _cached(self, recipe: object, rows: Rows) -> Rows:
        """Return the same rows from a table in the host cache. `recipe` names all that they depend on."""
        graph = self.graph
        device = self.context.device
        name = f"graphs-{digest(recipe)}-{device.type}"
        if self.context.few_items and not has_entry(graph.manifest.fingerprint, name):
            return lambda graphs: rows(graphs).to(device)

        def blocks() -> Iterator[np.ndarray]:
            return (rows(block).cpu().numpy() for block in Items("graph", np.arange(graph.graphs)).blocks(BLOCK))

        shape = (graph.graphs, rows(self.statistics.sample[:1]).shape[1])
        return self._rows_of(torch.from_numpy(cached_array(graph.manifest.fingerprint, name, shape, "float32", blocks)))

    def _rows_of(self, table: Tensor) -> Rows:
        return lambda graphs: table.index_select(0, graphs.tensor).to(self.context.device).float()

    def molecule_columns(self, columns: slice) -> Rows:
        """Return some of the columns of `molecules.molecule_rows`."""
        if self.context.few_items and not molecules.are_cached(self.graph):
            return lambda graphs: self._describe(tuple(graphs.ids.tolist()))[:, columns].to(self.context.device).float()
        return self._rows_of(molecules.molecule_rows(self.graph)[:, columns])

    @cached_property
    def descriptors(self) -> Rows:
        """A molecule's standardised descriptors."""
        return self.statistics.standardised("descriptors", self.molecule_columns(molecules.DESCRIPTORS))

    @cached_property
    def counts(self) -> Rows:
        """A graph's standardised `graph_summaries`, which are the floor's vector."""
        counts = self._cached("summaries", lambda graphs: graph_summaries(self.graph, graphs.tensor))
        return self.statistics.standardised("counts", counts)

    @cached_property
    def composition(self) -> Rows:
        """The standardised mean of the features of a graph's nodes."""
        x = self.context.sampler.x
        means = self._cached(["means", x.fingerprint], lambda graphs: self.context.vectors(x, graphs.tensor, "mean"))
        return self.statistics.standardised("composition", means)

    def inputs(self, graphs: Items) -> Tensor:
        """Return the [graphs, columns] table that the vectors start from, for a model that learns its own."""
        if self.uses_rdkit:
            fingerprints = self.molecule_columns(slice(molecules.DESCRIPTORS.start))
            return torch.cat([fingerprints(graphs), self.descriptors(graphs)], 1)
        return torch.cat([self.counts(graphs), self.composition(graphs)], 1)

    def vectors(self, name: str, prior: float, rows: Rows, depends_on: str = "") -> Vectors:
        """Return cached vectors. They may depend on the store, on their family's statistics, and on `depends_on`."""
        recipe = [name, self.statistics.fingerprint(name, name.partition("_")[0]), depends_on]
        cached = self._cached(recipe, rows)
        return Vectors(name, prior, True, cached, clustered=not self.uses_rdkit, discriminates=self.uses_rdkit)

    def kernel(self, name: str, prior: float, rows: Rows, kernel: Kernel, depends_on: str = "") -> Vectors:
        """Return `vectors` whose products approximate a kernel of these rows."""
        width = FINGERPRINT_WIDTH if name == "fingerprint" else WIDTH
        return self.vectors(name, prior, self.statistics.kernel_features(name, rows, kernel, width), depends_on)

    def embedding(self, prior: float) -> Vectors:
        """Return a kernel of the log sums of the embeddings' positive parts and of their negative parts."""
        h = embedded_rows(self.graph, self.context.encoder, self.context.sampler.x)
        parts = MappedRows(self.graph, "signs apart", 2 * h.width, lambda z: torch.cat([z, -z], 1).relu(), h)
        sums = self._cached(
            ["sums", parts.fingerprint], lambda graphs: signed_log(self.context.vectors(parts, graphs.tensor))
        )
        return self.kernel("embedding", prior, self.statistics.standardised("embedding", sums), gaussian, h.fingerprint)

    def for_baseline(self) -> Rows:
        """Return the baseline's rows: features of the mean of two kernels for molecules, and otherwise the counts."""
        if not self.uses_rdkit:
            return self.statistics.scaled("counts", self.counts)
        fingerprint = self.kernel("fingerprint", 1, self.molecule_columns(molecules.MORGAN), tanimoto)
        descriptors = self.kernel("descriptors", 1, self.descriptors, gaussian)
        return lambda graphs: torch.cat([fingerprint.rows(graphs), descriptors.rows(graphs)], 1) / 2**0.5


def molecule_kernel(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean of the kernels on substructures, atom pairs and descriptors, for rows of `Graphs.inputs`."""
    kernels = ((tanimoto, molecules.MORGAN), (tanimoto, molecules.ATOM_PAIRS), (gaussian, molecules.DESCRIPTORS))
    return reduce(torch.add, (kernel(a[:, columns], b[:, columns]) for kernel, columns in kernels)) / len(kernels)


def molecule_vectors(graphs: Graphs) -> list[Vectors]:
    """Return the vectors of molecules, from RDKit's fingerprints and descriptors and from the encoder."""
    if not graphs.uses_rdkit:
        return []
    morgan = graphs.molecule_columns(molecules.MORGAN)
    descriptors = graphs.molecule_columns(molecules.DESCRIPTORS)
    return [
        graphs.kernel("fingerprint", 0.20, morgan, tanimoto),
        graphs.kernel("fingerprint_pairs", 0.30, graphs.molecule_columns(molecules.ATOM_PAIRS), tanimoto),
        graphs.kernel("descriptors", 0.30, graphs.descriptors, gaussian),
        graphs.vectors("descriptors_linear", 0.10, graphs.statistics.scaled("descriptors_linear", graphs.descriptors)),
        graphs.embedding(0.10),
        Vectors("kernel", 1.0, True, graphs.inputs, "kernel"),
        Vectors("forest", 1.0, True, lambda items: torch.cat([morgan(items), descriptors(items)], 1), "forest"),
    ]


def count_vectors(graphs: Graphs) -> list[Vectors]:
    """Return the vectors of graphs that RDKit does not describe, from their counts and from the encoder."""
    if graphs.uses_rdkit:
        return []
    found = [
        graphs.vectors("counts", 0.45, graphs.statistics.scaled("counts", graphs.counts)),
        graphs.kernel("counts_kernel", 0.15, graphs.counts, laplacian),
        graphs.kernel("composition", 0.20, graphs.composition, laplacian, graphs.context.sampler.x.fingerprint),
        graphs.embedding(0.20),
    ]
    if graphs.inputs(graphs.statistics.sample[:1]).shape[1] <= MAX_COLUMNS:
        found.append(Vectors("trees", 0.3, True, graphs.inputs, "trees"))
    return found
