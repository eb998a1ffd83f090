"""A pretrained model: the encoder, the maps from stores' features to its input, and what its objective learned."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import FeatureSpace, Manifest
from distgp.formats.prompts import GivenModel
from distgp.formats.records import BorrowedRepresentation, ModelRecord, RepresentationRecord, StructureRecord
from distgp.io.document import Checksum
from distgp.io.location import Location
from distgp.io.tensors import Tensors, fingerprint, load_tensors, prefixed, save_tensors, under
from distgp.log import logger
from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.features import FeatureMap
from distgp.nn.inputs import InputMap, fit_input_map
from distgp.nn.layers import EncoderConfig
from distgp.ops.derived import Keep, LazyRows
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.store.feature_store import FeatureStore
from distgp.store.reader import Store
from distgp.store.saved import SavedRepresentation, Structure

WEIGHTS = "weights.safetensors"
STRUCTURE = "structure"
REPRESENTATION = "representation"
#: The prefix under which a model of a typed or timed graph keeps the tensors of `fit_inputs`.
INPUTS = "inputs"


@dataclass(frozen=True)
class Model:
    record: ModelRecord
    tensors: Tensors
    #: Structure vectors, keyed by the fingerprint of the store whose nodes they belong to.
    structures: dict[str, Structure] = field(default_factory=dict)
    #: The saved representations, with the same keys. They hold only for these weights.
    representations: dict[str, SavedRepresentation] = field(default_factory=dict)

    @staticmethod
    def load(path: str | os.PathLike[str] | Location) -> "Model":
        folder = Location.of(path)
        record = ModelRecord.read(folder)

        def listed(kind: str) -> list[Location]:
            return [record.verified(folder, name).parent for name in record.files if name.startswith(f"{kind}/")]

        structures = map(Structure.open, listed(STRUCTURE))
        representations = map(SavedRepresentation.open, listed(REPRESENTATION) + _borrowed(folder, record.borrowed))
        return Model(
            record,
            load_tensors(folder, record, WEIGHTS),
            {one.record.store: one for one in structures},
            {one.record.store: one for one in representations},
        )

    @staticmethod
    def load_for(path: str | Location, store: Store) -> "Model":
        """Load a model, and refuse it if it cannot be applied to the store."""
        model = Model.load(path)
        model.check(store)
        return model

    def save(self, folder: Location) -> ModelRecord:
        """Write the weights, and return the record that completes the folder once it is written too.

        The structure vectors are copied, because they could not be computed again exactly. A representation that lies
        in another folder is only referred to.
        """
        files = save_tensors(folder, WEIGHTS, self.tensors)
        for store, structure in self.structures.items():
            structure.copy_to(folder / STRUCTURE / store)
            name = f"{STRUCTURE}/{store}/{StructureRecord.FILE}"
            files[name] = Checksum.of(folder / name)
        borrowed = None
        for store, saved in self.representations.items():
            checksum = Checksum.of(saved.folder / RepresentationRecord.FILE)
            if saved.folder == folder / REPRESENTATION / store:
                files[f"{REPRESENTATION}/{store}/{RepresentationRecord.FILE}"] = checksum
            else:
                relative = saved.folder.relative_to(folder)
                borrowed = BorrowedRepresentation(path=saved.folder.uri, relative=relative, checksum=checksum)
        return self.identified().record.model_copy(update={"files": files, "borrowed": borrowed})

    def identified(self) -> "Model":
        """Return this model with the fingerprint of its present weights in its record."""
        identity = digest(fingerprint(self.tensors), self.record.encoder, self.record.fanout)
        return replace(self, record=self.record.model_copy(update={"fingerprint": identity}))

    @property
    def description(self) -> GivenModel:
        """What prompts remember of this model if they replace it with one that is pretrained again."""
        encoder = fingerprint(under("encoder", self.tensors))
        return GivenModel(fingerprint=self.record.fingerprint, encoder=encoder, until=self.record.until)

    def structure_for(self, manifest: Manifest) -> Structure | None:
        """Return the structure vectors of the store, or of the store as it was before rows were appended."""
        return next((self.structures[store] for store in manifest.lineage if store in self.structures), None)

    def representation_for(self, manifest: Manifest) -> SavedRepresentation | None:
        """Return the saved representation of the store, or of the store as it was before rows were appended."""
        return next((self.representations[store] for store in manifest.lineage if store in self.representations), None)

    def encoder(self, device: torch.device | str = "cpu") -> Encoder:
        """Return a new, frozen copy of the encoder: in eval mode and without gradients."""
        self.check_plain("this use")
        config = EncoderConfig.parse(self.record.encoder, ModelRecord.FILE)
        # On "meta", the sizes in the record cost no memory until the weights confirm them. Users' layers may compute
        # while they are built, or hold tensors outside their state, so they get real ones.
        with torch.device("meta" if ENCODERS.is_built_in(config.encoder) else "cpu"), keys.seeded(0):
            encoder = Encoder(config, self.record.width_in, self.record.edge_width)
        weights = {name: tensor.clone() for name, tensor in under("encoder", self.tensors).items()}
        try:
            encoder.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise InputError(
                f"{WEIGHTS} does not fit {ModelRecord.FILE}: {str(error).splitlines()[-1].strip()}"
            ) from None
        return encoder.to(device).eval().requires_grad_(False)

    def check_plain(self, use: str) -> None:
        """Refuse a model of a typed or timed graph. `use` names what needs an encoder of plain graphs."""
        if self.record.layout:
            raise InputError(
                f"The model reads node types, relations and times, and {use} needs an encoder of plain graphs. "
                "Pretrain one, as with --method dgi or --encoder gcn."
            )

    def feature_map(self, space: FeatureSpace) -> FeatureMap | None:
        """Return the row-wise part of `input_map`, or None if the model has no map for these features."""
        inputs = self.input_map(space)
        return inputs.features if inputs else None

    def input_map(self, space: FeatureSpace) -> InputMap | None:
        """Return the map from these features to the encoder's input, or None if the model has none."""
        spaces = self.record.spaces
        known = [index for index, other in enumerate(spaces) if space.matches(other)]
        exact = [index for index in known if spaces[index] == space]
        if not known:
            return None
        return InputMap(self.record.inputs, under(f"features.{(exact or known)[0]}", self.tensors))

    def reads_structure(self, manifest: Manifest) -> bool:
        """Return whether the encoder's input for this store includes the store's structure vectors."""
        mapping = self.input_map(manifest.node_features)
        return bool(mapping and mapping.structure_width and not manifest.graphs)

    def check(self, store: Store) -> None:
        """Refuse a store that the model cannot be applied to, even through `adapted`."""
        record = self.record
        space = store.manifest.node_features
        edges = store.manifest.edge_features
        if record.layout:
            if record.layout != store.manifest.layout:
                raise InputError(
                    f"{store.location}: its tables, columns, links or times are not those that the model was "
                    "pretrained on. Shard it with --like and that store."
                )
            return
        if edges and record.edge_features and not edges.matches(record.edge_features):
            raise InputError(
                f"{store.location}: its edges have {edges}, but the model takes "
                f"{record.edge_features}. Pretrain with --set edge_features=false to take both."
            )
        if self.feature_map(space):
            return
        mismatch = f"{store.location}: it has {space}, but the model takes {record.spaces[0]}."
        if space.text_model and record.spaces[0].text_model:
            raise InputError(f"{mismatch} Shard it again with that text model.")
        if record.svd is None:
            raise InputError(f"{mismatch} Use a store with the same features, or pretrain with --svd N to transfer.")

    def adapted(self, graph: Graph) -> "Model":
        """Return this model with an SVD map for the graph's features, which is fitted if the model has none."""
        record = self.record
        space = graph.manifest.node_features
        if record.layout or self.feature_map(space):
            return self
        fitted = fit_input_map([graph], record.svd, record.inputs, record.input_structure, record.method != "auto")
        tensors = self.tensors | prefixed(f"features.{len(record.spaces)}", fitted.tensors)
        return replace(self, record=record.model_copy(update={"spaces": [*record.spaces, space]}), tensors=tensors)

    def transferred(self, graph: Graph, executor: Executor) -> "Model":
        """Return the model `adapted` to the graph. If a map has to be fitted, a worker fits it and the user is told."""
        if self.record.layout or self.feature_map(graph.manifest.node_features):
            return self
        logger.info(
            f"{graph.store.location} has {graph.manifest.node_features}, and the model knows {self.record.spaces[0]}. "
            f"Transferring through this store's own SVD to {self.record.svd}; equal width does not align the two."
        )
        return executor.once(self.adapted, graph)

    def input_rows(self, graph: Graph, keep: Keep = LazyRows.stored) -> FeatureStore:
        """Return the encoder's [nodes, width_in] input for the graph. By default it is built in the host cache."""
        self.check_plain("this use")
        mapping = self.input_map(graph.manifest.node_features)
        assert mapping is not None, "adapt the model to the graph first"
        structure = self.structure_for(graph.manifest)
        if structure is None and self.reads_structure(graph.manifest):
            raise InputError(
                f"{graph.store.location}: the encoder reads the structure vectors of another graph, so its prompts "
                "would answer at chance on this store. Tune on this store."
            )
        return mapping.rows(graph, keep, structure)

    def sampler(self, graph: Graph, device: torch.device | str = "cpu", keep: Keep = LazyRows.stored) -> Sampler:
        """Return a keyed sampler of the batches that this model's encoder takes."""
        return Sampler(graph, self.input_rows(graph, keep), self.record.fanout, torch.device(device))


def _borrowed(folder: Location, reference: BorrowedRepresentation | None) -> list[Location]:
    """Return the folder of the representation that a model refers to, unless that has gone or has been replaced."""
    if reference is None:
        return []
    for place in folder.places(reference.path, reference.relative):
        with suppress(InputError, OSError):
            return [reference.checksum.verify(place / RepresentationRecord.FILE).parent]
    model = Location.of(reference.path).parent.parent
    logger.info(f"The model {model} has moved or changed, so each host derives its rows again.")
    return []
