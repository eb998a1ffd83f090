"""The views of a whole graph. Each is computed once for every graph of the store, and shared by all tasks."""

from collections.abc import Callable
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from distgp.config import digest
from distgp.errors import InputError
from distgp.nn.features import signed_log
from distgp.nn.inference import embedded_rows
from distgp.ops.derived import MappedRows
from distgp.representation import molecules
from distgp.store.cache import cached_array, has_entry
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.auto.views.survey import Kernel, Survey, Vectors, gaussian, laplacian, tanimoto
from distgp.tuning.methods.auto.views.trees import BoostedTrees
from distgp.tuning.methods.floor import graph_summaries

#: Graphs whose vectors are computed at once.
BLOCK = 2048
#: Dimensions that are kept of a kernel. Substructures are so many that theirs needs more.
WIDTH = 128
FINGERPRINT_WIDTH = 256
#: Trees are given tables of at most this many columns.
MAX_COLUMNS = 256


class GraphViews:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.context = survey.context
        self.graph = survey.graph
        self._holds_molecules = molecules.holds_molecules(self.graph.manifest)
        usable = self._holds_molecules and molecules.has_rdkit()
        self.uses_rdkit = bool(survey.fitted("rdkit", lambda: torch.tensor(usable)))
        if self.uses_rdkit and not usable:
            raise InputError("These prompts read molecules' fingerprints, which needs RDKit. Run `pip install rdkit`.")

    def all(self) -> list[View]:
        if self.uses_rdkit:
            return [
                self._fingerprint(0.20),
                self._kernel_view("fingerprint_pairs", 0.30, self._columns(molecules.ATOM_PAIRS), tanimoto),
                self._kernel_view("descriptors", 0.30, self._descriptors, gaussian),
                self.view("descriptors_linear", 0.10, self.survey.scaled("descriptors_linear", self._descriptors)),
                self._embedding(0.10),
                self._forest(1.0),
            ]
        views = [
            self.view("counts", 0.45, self.survey.scaled("counts", self._counts)),
            self._kernel_view("counts_kernel", 0.15, self._counts, laplacian),
            self._kernel_view("composition", 0.20, self._composition, laplacian),
            self._embedding(0.20),
        ]
        if self.inputs(self.survey.sample[:1]).shape[1] <= MAX_COLUMNS:
            views.append(BoostedTrees("trees", 0.3, True, self.inputs))
        return views

    def for_baseline(self) -> Vectors:
        """For molecules, features of the mean of two kernels; for other graphs, the floor's counts."""
        if not self.uses_rdkit:
            return self.survey.scaled("counts", self._counts)
        views = (self._fingerprint(1), self._kernel_view("descriptors", 1, self._descriptors, gaussian))
        return lambda graphs: torch.cat([view.vectors(graphs) for view in views], 1) / 2**0.5

    def notes(self) -> list[str]:
        if self._holds_molecules and not self.uses_rdkit:
            return ["Warning: RDKit is not installed, so auto goes without fingerprints. Run `pip install rdkit`."]
        return []

    def inputs(self, graphs: Tensor) -> Tensor:
        """[graphs, columns]: what the views start from, for a model that learns its own."""
        if self.uses_rdkit:
            return torch.cat([self._columns(slice(molecules.DESCRIPTORS.start))(graphs), self._descriptors(graphs)], 1)
        return torch.cat([self._counts(graphs), self._composition(graphs)], 1)

    def view(self, name: str, prior: float, vectors: Vectors, *depends_on: str) -> LinearView:
        """Of vectors that depend only on the store, on what has been surveyed so far, and on `depends_on`."""
        recipe = [name, self.survey.fingerprint(), *depends_on]
        cached = self._cached(recipe, vectors)
        return LinearView(name, prior, True, cached, clustered=not self.uses_rdkit, discriminates=self.uses_rdkit)

    def _cached(self, recipe: object, vectors: Vectors) -> Vectors:
        graph = self.graph
        name = f"graphs-{digest(recipe)}-{self.context.device.type}"
        if self.context.few_items and not has_entry(graph.manifest.fingerprint, name):
            return lambda graphs: vectors(graphs).to(self.context.device)
        table = cached_array(
            graph.manifest.fingerprint,
            name,
            (graph.graphs, vectors(self.survey.sample[:1]).shape[1]),
            "float32",
            lambda: (vectors(block).cpu().numpy() for block in torch.arange(graph.graphs).split(BLOCK)),
        )
        return self._rows_of(torch.from_numpy(table))

    def _rows_of(self, table: Tensor) -> Vectors:
        return lambda graphs: table.index_select(0, graphs).to(self.context.device).float()

    def _kernel_view(self, name: str, prior: float, vectors: Vectors, kernel: Kernel, width: int = WIDTH) -> LinearView:
        return self.view(name, prior, self.survey.kernel_features(name, vectors, kernel, width))

    def _fingerprint(self, prior: float) -> LinearView:
        return self._kernel_view("fingerprint", prior, self._columns(molecules.MORGAN), tanimoto, FINGERPRINT_WIDTH)

    def _forest(self, prior: float) -> View:
        from distgp.tuning.methods.auto.views.forest import Forest  # its libraries take a second to import

        parts = [self._columns(columns) for columns in (molecules.MORGAN, molecules.DESCRIPTORS)]
        return Forest("forest", prior, True, lambda graphs: torch.cat([part(graphs) for part in parts], 1))

    def _columns(self, columns: slice) -> Vectors:
        if self.context.few_items and not molecules.are_cached(self.graph):
            return lambda graphs: self._described(tuple(graphs.tolist()))[:, columns]
        return self._rows_of(molecules.molecule_rows(self.graph)[:, columns])

    @cached_property
    def _described(self) -> Callable[[tuple[int, ...]], Tensor]:
        """Several views ask for the same molecules in turn."""
        device = self.context.device
        return lru_cache(1)(lambda graphs: molecules.describe_some(self.graph, graphs).to(device, torch.float32))

    @cached_property
    def _descriptors(self) -> Vectors:
        return self.survey.standardised("descriptors", self._columns(molecules.DESCRIPTORS))

    @cached_property
    def _counts(self) -> Vectors:
        """The floor's vector."""
        counts = self._cached("summaries", lambda graphs: graph_summaries(self.graph, graphs))
        return self.survey.standardised("counts", counts)

    @cached_property
    def _composition(self) -> Vectors:
        """The mean of the nodes' features."""
        x = self.context.sampler.x
        means = self._cached(["means", x.fingerprint], lambda graphs: self.context.vectors(x, graphs, "mean"))
        return self.survey.standardised("composition", means)

    def _embedding(self, prior: float) -> View:
        """The log sums of the embeddings' positive and of their negative parts."""
        h = embedded_rows(self.graph, self.context.encoder, self.context.sampler.x)
        parts = MappedRows(self.graph, "signs apart", 2 * h.width, lambda z: torch.cat([z, -z], 1).relu(), h)
        sums = self._cached(["sums", parts.fingerprint], lambda graphs: signed_log(self.context.vectors(parts, graphs)))
        vectors = self.survey.kernel_features("embedding", self.survey.standardised("embedding", sums), gaussian, WIDTH)
        return self.view("embedding", prior, vectors, h.fingerprint)
