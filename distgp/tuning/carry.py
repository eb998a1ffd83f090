"""Carry saved prompts over to a new export of their store, by renumbering all that they keep for single items."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.io.tensors import Tensors
from distgp.nn.model import Model
from distgp.representation.statistics import store_key
from distgp.sampling.graph import Graph
from distgp.store.cache import cached_array
from distgp.store.graph_store import concat_ranges, to_ptr
from distgp.store.saved import Structure
from distgp.tasks.export import Renumbering
from distgp.tuning.auto.tuner import EARLIER

#: The methods whose prompts keep something for single items of their store.
CARRIED = ("auto", "baseline")
#: For each prompt tensor that holds internal ids, the name of the tensor that has one row for each of those ids.
ROWS_BY_ID = {
    "items": "labels",
    "labels.propagated.items": "labels.propagated.labels",
    "labels_plain.propagated.items": "labels_plain.propagated.labels",
    "network.residual.items": "network.residual.labels",
    "labels_nearby.pagerank.nodes": "labels_nearby.pagerank.scores",
    "labels_nearby_plain.pagerank.nodes": "labels_nearby_plain.pagerank.scores",
}


@dataclass(frozen=True, kw_only=True)
class CarriedStructure(Structure):
    """An earlier store's structure vectors under a new export's ids. New nodes have zeros, as appended ones do."""

    earlier: Structure
    earlier_ids: np.ndarray

    @property
    def known_nodes(self) -> int:
        return 0

    def read(self, nodes: np.ndarray) -> np.ndarray:
        earlier = self.earlier.record
        shape = (earlier.nodes, earlier.width)
        vectors = cached_array(self.record.store, earlier.fingerprint, shape, earlier.dtype, self.earlier.blocks)
        ids = self.earlier_ids[nodes]
        is_known = (ids >= 0) & (ids < earlier.nodes)
        return vectors[ids * is_known] * is_known[:, None]


def carried_model(model: Model, renumbering: Renumbering, graph: Graph) -> Model:
    """Return the prompts' model with its structure vectors renumbered for the new export."""
    if not model.structures:
        return model
    (earlier,) = model.structures.values()
    store = graph.manifest.fingerprint
    changes = {"store": store, "fingerprint": digest(earlier.record.fingerprint, store), "parts": [graph.nodes]}
    record = earlier.record.model_copy(update=changes)
    carried = CarriedStructure(earlier.folder, record, earlier=earlier, earlier_ids=renumbering.earlier_ids)
    return replace(model, structures={store: carried})


def _in_new_order(ids: Tensor, renumbering: Renumbering) -> tuple[Tensor, Tensor]:
    """Return the ascending new ids of those that the new export has, and their positions among `ids`."""
    new_ids, rows = torch.from_numpy(renumbering.new_ids[ids.numpy()]).sort()
    return new_ids[new_ids >= 0].to(ids.dtype), rows[new_ids >= 0]


def carried_prompt(prompt: Tensors, renumbering: Renumbering) -> Tensors:
    """Return a prompt of the default tuner or of the baseline with the new export's ids."""
    prompt = dict(prompt)
    for ids in ROWS_BY_ID.keys() & prompt.keys():
        prompt[ids], rows = _in_new_order(prompt[ids], renumbering)
        prompt[ROWS_BY_ID[ids]] = prompt[ROWS_BY_ID[ids]][rows]
    return prompt


def carried_state(state: Tensors, renumbering: Renumbering, graph: Graph) -> Tensors:
    """Return the shared state of the default tuner or of the baseline, marked as fitted on the new export."""
    history = f"{EARLIER}."
    reads_earlier_labels = "earlier.mean" in state  # Otherwise any start was learned on another store.
    keys = [name for name in state if name.rpartition(".")[2] == "store" and not name.startswith(history)]
    state = state | dict.fromkeys(keys + [f"{history}store"] * reads_earlier_labels, store_key(graph))
    if reads_earlier_labels:
        items, rows = _in_new_order(state[f"{history}items"], renumbering)
        ptr = state[f"{history}members.ptr"].long()
        sizes = ptr.diff()[rows]
        state[f"{history}items"] = items
        state[f"{history}profiles"] = state[f"{history}profiles"][rows]
        state[f"{history}members.classes"] = state[f"{history}members.classes"][concat_ranges(ptr[rows], sizes)]
        state[f"{history}members.ptr"] = to_ptr(sizes)
    return state
