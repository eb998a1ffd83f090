"""Compute a store's representation once, and save it in a model, one array after another."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.records import ArrayRecord, RepresentationRecord
from distgp.io.location import Location
from distgp.io.tensors import prefixed, save_tensors
from distgp.log import logger
from distgp.nn.inputs import NARROW
from distgp.nn.layers import Layer
from distgp.nn.model import REPRESENTATION, Model
from distgp.ops import pagerank
from distgp.ops.derived import LazyRows, Workspace
from distgp.ops.rounding import survives_rounding
from distgp.ops.saved import SavedRows, save_array
from distgp.representation.changes import log_strengths
from distgp.representation.context import EMBEDDINGS, ModelOnGraph
from distgp.representation.floor import FLOOR, fit_floor, floor_rows
from distgp.representation.items import Representation
from distgp.representation.projection import VIEWS
from distgp.representation.statistics import STORE
from distgp.representation.structure import with_structure
from distgp.representation.text import FROZEN, TRAINED, text_state
from distgp.sampling.graph import Graph
from distgp.store.cache import remove
from distgp.store.feature_store import FeatureStore
from distgp.store.saved import STATISTICS, SavedArray, SavedRepresentation

#: An array is saved in 16 bits if its largest value lies in this range, within which float16 keeps its precision.
HALF_RANGE = (2.0**-6, 2.0**15)


def _largest(rows: FeatureStore, graph: Graph) -> float:
    """Return the largest magnitude among the rows that this process owns."""
    return float(torch.stack([rows.span(*span).abs().max() for span in graph.spans(rows.width)]).max())


def _saved(rows: LazyRows, folder: Location) -> SavedArray:
    """Return the array as it is saved under its name in `folder`. It is computed only if it is not there."""
    graph = rows.graph
    folder = folder / rows.name
    with suppress(InputError):
        record = ArrayRecord.read(folder)
        if record.fingerprint == rows.fingerprint:
            return SavedArray(folder, record)
    folder.delete()
    with Workspace(graph, f"{rows.fingerprint} {folder.uri}") as workspace:
        array = rows.stored() if graph.has_derived(rows.recipe) else workspace.stored(rows)
        peak = max(graph.by_owner(partial(_largest, array)))
        is_half = rows.width > NARROW and HALF_RANGE[0] <= peak <= HALF_RANGE[1]
        is_half = is_half and survives_rounding(graph, array, torch.float16)
        record = ArrayRecord.of(graph.manifest, rows.fingerprint, rows.width, "float16" if is_half else "float32")
        return save_array(graph, folder, record, lambda _, *span: array.span(*span))


def saves_inputs(graph: Graph) -> bool:
    """Return whether the encoder's inputs are saved before training, so that the workers can share their passes."""
    return not graph.graphs and graph.manifest.edges > pagerank.IN_MEMORY_EDGES


def keep_input(model_folder: Location, rows: LazyRows) -> FeatureStore:
    """Keep an array that training reads. That of a large graph is saved where its representation will need it too."""
    if not (rows.name and saves_inputs(rows.graph)):
        return rows.stored()
    saved = _saved(rows, model_folder / REPRESENTATION / rows.graph.manifest.fingerprint)
    return SavedRows(rows.graph, saved, resident=True)


@dataclass
class _Saving(ModelOnGraph):
    """A context that saves each named array in `folder` when it is first kept."""

    folder: Location = field(kw_only=True)
    arrays: dict[str, ArrayRecord] = field(default_factory=dict)

    @property
    def saves(self) -> bool:
        return True

    def keep(self, rows: LazyRows, half: bool = False) -> FeatureStore:
        if not rows.name:
            return super().keep(rows, half)
        saved = _saved(rows, self.folder)
        self.arrays[rows.name] = saved.record
        return SavedRows(self.graph, saved, resident=True)

    def save(self) -> SavedRepresentation:
        """Compute and save all arrays, and then the statistics and the record that completes the folder."""
        self.keep(log_strengths(self.graph))
        state = text_state(self)
        Representation(self, state)
        del state[STORE]  # Prompts name the store that they were tuned on, which may be a later revision.
        if self.model.record.method != "auto":
            self.keep(self.embedded_rows())
        floor = fit_floor(self)
        floor_rows(self, floor)
        for child in self.folder.children():
            if child.name not in self.arrays:  # Only training has read it.
                child.delete()
        files = save_tensors(self.folder, STATISTICS, prefixed(VIEWS, state) | prefixed(FLOOR, floor))
        manifest = self.graph.manifest
        segments = [segment.name for segment in manifest.segments]
        record = RepresentationRecord(store=manifest.fingerprint, segments=segments, arrays=self.arrays, files=files)
        record.write(self.folder)
        for name, array in self.arrays.items():
            # The others were steps on the way, and need not stay decoded.
            if name not in (VIEWS, FLOOR, EMBEDDINGS, FROZEN, TRAINED):
                remove(array.store, array.fingerprint)
        return SavedRepresentation(self.folder, record)


def with_representation(model: Model, graph: Graph, folder: Location, scratch: Location, executor: Executor) -> Model:
    """Return the model with the graph's structure vectors and its representation. Any that it lacks are computed.

    Nothing is saved of a collection or of a graph whose histories the model reads, because each of their items is
    computed from its own surroundings. A model of format version 1 or 2 gets only the structure vectors.

    Args:
        model: The trained model.
        graph: The graph.
        folder: The model's folder, which gets the structure vectors and all that is computed.
        scratch: Where unfinished work is kept, so that an interrupted run resumes.
        executor: Where to compute.
    """
    model = with_structure(model, graph, folder, scratch, executor)
    if not model.record.projection or model.record.layout or graph.graphs or model.representation_for(graph.manifest):
        return model
    logger.info(f"Computing the representation of {graph.store.location}.")
    store = graph.manifest.fingerprint

    def save(graph: Graph) -> SavedRepresentation:
        on_device = graph.device if graph.is_divided else torch.device(device)
        return _Saving(model, graph, "node", on_device, folder=folder / REPRESENTATION / store).save()

    device = executor.device
    saved = executor.passes(save, graph) if _is_divisible(model, graph) else executor.once(save, graph)
    return replace(model, representations=model.representations | {store: saved})


def _is_divisible(model: Model, graph: Graph) -> bool:
    """Return whether every row of the representation can be computed from the node's own edges, pass by pass."""
    structure = model.structure_for(graph.manifest)
    is_extended = structure is not None and structure.known_nodes < graph.nodes
    return not (is_extended or any(cast(Layer, layer).needs_whole_graph() for layer in model.encoder().layers))
