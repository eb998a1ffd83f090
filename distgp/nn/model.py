"""A pretrained model: the encoder, the maps from stores' features to its input, and what its objective learned."""

import os
from dataclasses import dataclass

import torch

from distgp.config import digest
from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.tensors import Tensors, load_tensors, prefixed, save_tensors, under
from distgp.nn.config import EncoderConfig
from distgp.nn.encoder import Encoder
from distgp.nn.features import FeatureMap, fit_feature_map
from distgp.nn.inference import fingerprint
from distgp.sampling.graph import Graph
from distgp.sampling.sampler import Sampler
from distgp.store.manifest import FeatureSpace
from distgp.store.reader import Store
from distgp.store.records import ModelRecord

WEIGHTS = "weights.safetensors"


def describe(space: FeatureSpace) -> str:
    if space.text_model:
        return f"{space.width} features from the text model {space.text_model}"
    names = f" ({', '.join(space.names[:4])}{', ...' if len(space.names) > 4 else ''})" if space.names else ""
    return f"{space.width} {'' if space.origin == 'given' else space.origin + ' '}features{names}"


def same_features(one: FeatureSpace, other: FeatureSpace) -> bool:
    """Unnamed columns are taken on trust."""
    named = one.names is not None and other.names is not None
    return one == other if named else one.model_dump(exclude={"names"}) == other.model_dump(exclude={"names"})


@dataclass(frozen=True)
class Model:
    record: ModelRecord
    tensors: Tensors

    @staticmethod
    def load(path: str | os.PathLike[str] | Location) -> "Model":
        folder = Location.of(path)
        record = ModelRecord.read(folder)
        return Model(record, load_tensors(folder, record, WEIGHTS))

    def save(self, folder: Location) -> ModelRecord:
        """Write the weights, and return the record that completes the folder once it is written too."""
        identity = digest(fingerprint(self.tensors), self.record.encoder, self.record.fanout)
        return self.record.model_copy(
            update={"files": save_tensors(folder, WEIGHTS, self.tensors), "fingerprint": identity}
        )

    def encoder(self, device: torch.device | str = "cpu") -> Encoder:
        """A new copy of the encoder, frozen: in eval mode and without gradients."""
        record, edges = self.record, self.record.edge_features
        config = EncoderConfig.parse(record.encoder, ModelRecord.FILE)
        with torch.device("meta"):  # the sizes in the record cost no memory until the weights confirm them
            encoder = Encoder(config, record.width_in, edges.width if edges else 0)
        weights = {name: tensor.clone() for name, tensor in under("encoder", self.tensors).items()}
        try:
            encoder.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            raise InputError(
                f"{WEIGHTS} does not fit {ModelRecord.FILE}: {str(error).splitlines()[-1].strip()}"
            ) from None
        return encoder.to(device).eval().requires_grad_(False)

    def feature_map(self, space: FeatureSpace) -> FeatureMap | None:
        spaces = self.record.spaces
        known = [index for index, other in enumerate(spaces) if same_features(space, other)]
        exact = [index for index in known if spaces[index] == space]
        return FeatureMap(under(f"features.{(exact or known)[0]}", self.tensors)) if known else None

    def check(self, store: Store) -> None:
        """Refuse a store that the model cannot be applied to, even through `adapted`."""
        space, edges, record = store.manifest.node_features, store.manifest.edge_features, self.record
        if edges and record.edge_features and not same_features(edges, record.edge_features):
            raise InputError(
                f"{store.location}: its edges have {describe(edges)}, but the model takes "
                f"{describe(record.edge_features)}. Pretrain with --set edge_features=false to take both."
            )
        if self.feature_map(space):
            return
        mismatch = f"{store.location}: it has {describe(space)}, but the model takes {describe(record.spaces[0])}."
        if space.text_model and record.spaces[0].text_model:
            raise InputError(f"{mismatch} Shard it again with that text model.")
        if record.svd is None:
            raise InputError(f"{mismatch} Use a store with the same features, or pretrain with --svd N to transfer.")

    def adapted(self, graph: Graph) -> "Model":
        """This model, with an SVD map fitted to the graph's features if it has none for them."""
        space, record = graph.manifest.node_features, self.record
        if self.feature_map(space):
            return self
        fitted = fit_feature_map([graph], record.svd, record.inputs)
        tensors = self.tensors | prefixed(f"features.{len(record.spaces)}", fitted.tensors)
        return Model(record.model_copy(update={"spaces": [*record.spaces, space]}), tensors)

    def sampler(self, graph: Graph, device: torch.device | str = "cpu", keyed: bool = True) -> Sampler:
        """Batches of the graph as this model's encoder takes them."""
        mapping = self.feature_map(graph.manifest.node_features)
        assert mapping is not None, "adapt the model to the graph first"
        return Sampler(graph, mapping.rows(graph), self.record.fanout, torch.device(device), keyed)
