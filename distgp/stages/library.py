"""The Python API beyond the verbs: a pretrained encoder as a module, and users' own methods."""

import os

from torch import Tensor, nn

from distgp.errors import InputError
from distgp.nn.convolutions import Layer
from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.features import FeatureMap
from distgp.nn.model import Model, describe
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.objectives.base import Objective
from distgp.store.reader import Store
from distgp.tuning.base import Tuner
from distgp.tuning.methods import TUNERS


class PretrainedEncoder(nn.Module):
    """Maps raw features as in pretraining, then encodes. Called like a PyG model; returns [nodes, width]."""

    def __init__(self, features: FeatureMap, encoder: Encoder, width_in: int) -> None:
        super().__init__()
        self.encoder, self.width_in, self.width = encoder, width_in, encoder.width
        self.features = nn.Module()
        for name, tensor in features.tensors.items():
            self.features.register_buffer(name, tensor)

    def forward(
        self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, edge_attr: Tensor | None = None
    ) -> Tensor:
        if x.dim() != 2 or x.shape[1] != self.width_in:
            raise InputError(f"x has the shape {list(x.shape)}, but the model takes [nodes, {self.width_in}].")
        mapped = FeatureMap(dict(self.features.named_buffers()))(x)
        return self.encoder.on_edges(mapped, edge_index, edge_weight, edge_attr)


def load_encoder(model: str | os.PathLike[str], store: str | os.PathLike[str] | None = None) -> nn.Module:
    """The model's encoder, in eval mode and ready to fine-tune: `encoder(x, edge_index)`.

    For a model pretrained on stores with different features, `store` says whose to take; by default the first's.
    """
    loaded = Model.load(model)
    space = Store.open(store).manifest.node_features if store else loaded.record.spaces[0]
    if (features := loaded.feature_map(space)) is None:
        raise InputError(f"{store}: it has {describe(space)}, which {model} was not pretrained on.")
    return PretrainedEncoder(features, loaded.encoder().requires_grad_(True), space.width).eval()


def _checked(name: str, given: object, base: type) -> None:
    if not (isinstance(given, type) and issubclass(given, base)):
        raise InputError(f'"{name}" must be registered with a subclass of distgp.{base.__name__}, not with {given!r}.')


def register_objective(name: str, objective: type[Objective]) -> None:
    """Make `pretrain(method=name)` use this class, here and on Ray's workers."""
    _checked(name, objective, Objective)
    OBJECTIVES.add(name, objective)


def register_tuner(name: str, tuner: type[Tuner]) -> None:
    """Make `tune(method=name)` use this class. Register it again in any program that predicts with its prompts."""
    _checked(name, tuner, Tuner)
    TUNERS.add(name, tuner)


def register_encoder(name: str, layer: type[Layer]) -> None:
    """Make `pretrain(encoder=name)` stack this layer. Register it again in any program that opens such a model."""
    _checked(name, layer, Layer)
    ENCODERS.add(name, layer)
