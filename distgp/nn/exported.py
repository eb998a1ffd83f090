"""A model's encoder as a torch module that users can call and fine-tune in their own PyG code."""

import torch
from torch import Tensor, nn

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.nn.encoder import Encoder
from distgp.nn.inputs import InputMap
from distgp.nn.model import Model
from distgp.ops.structure import structure_rows
from distgp.sampling.batches import Block
from distgp.sampling.graph import LocalGraph
from distgp.store.feature_store import FeatureStore
from distgp.store.reader import Store, find_store

#: A graph, and the structure vectors of its nodes that an encoder reads.
GraphStructure = tuple[LocalGraph, FeatureStore]


class PretrainedEncoder(nn.Module):
    """A pretrained encoder with its feature map. It is called like a PyG model, and returns [nodes, width]."""

    def __init__(self, inputs: InputMap, encoder: Encoder, width_in: int, structure: GraphStructure | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.width_in = width_in
        self.width = encoder.width
        self._kind = inputs.kind
        self._structure = structure
        self.features = nn.Module()
        for name, tensor in inputs.tensors.items():
            self.features.register_buffer(name, tensor)

    @staticmethod
    def load(folder: Location, store: Store | None) -> "PretrainedEncoder":
        """Return a model's encoder for the features of a store, by default of the first that it was pretrained on."""
        model = Model.load(folder)
        model.check_plain("load_encoder")
        space = store.manifest.node_features if store else model.record.spaces[0]
        inputs = model.input_map(space)
        if inputs is None:
            raise InputError(f"{store and store.location}: it has {space}, which {folder} was not pretrained on.")
        structure = _structure_of(model, folder, store) if inputs.structure_width else None
        return PretrainedEncoder(inputs, model.encoder().requires_grad_(True), space.width, structure).eval()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        edge_weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
        n_id: Tensor | None = None,
    ) -> Tensor:
        """Embed a graph. `n_id` gives its nodes' numbers in the store, if it is not the whole store."""
        if x.dim() != 2 or x.shape[1] != self.width_in:
            raise InputError(f"x has the shape {list(x.shape)}, but the model takes [nodes, {self.width_in}].")
        block = Block.from_edges(len(x), edge_index, edge_weight, edge_attr)
        inputs = InputMap(self._kind, dict(self.features.named_buffers()))
        return self.encoder.on_block(inputs.on_block(x, block, self._structure_rows(x, edge_index, n_id)), block)

    def _structure_rows(self, x: Tensor, edge_index: Tensor, n_id: Tensor | None) -> Tensor | None:
        if self._structure is None:
            return None
        graph, rows = self._structure
        if n_id is None and (len(x), edge_index.shape[1]) != (graph.nodes, graph.manifest.edges):
            raise InputError(
                f"The encoder reads the structure vectors of {graph.store.location}, and this is not that whole graph. "
                "Pass n_id with the nodes' numbers in it. For other graphs, pretrain with structure=off."
            )
        return rows.take(torch.arange(len(x)) if n_id is None else n_id.cpu()).to(x)


def _structure_of(model: Model, folder: Location, store: Store | None) -> GraphStructure | None:
    """Return the structure vectors that the encoder reads on a store. It reads none on a collection."""
    store = store or find_store(model.record.stores[0], folder, "Pass it as store.")
    if not model.reads_structure(store.manifest):
        return None
    structure = model.structure_for(store.manifest)
    if structure is None:
        raise InputError(
            f"{folder}: its encoder reads structure vectors, and it has none of {store.location}. "
            "Pretrain on that store, or with structure=off."
        )
    graph = LocalGraph(store)
    return graph, structure_rows(graph, structure)
