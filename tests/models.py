"""Encoders built in memory, and the weights of saved models."""

from pathlib import Path

from safetensors.torch import load_file

from distgp.nn.encoder import ENCODERS, Encoder
from distgp.nn.layers import EncoderConfig

ENCODER_NAMES = ENCODERS.names()


def make_encoder(width, edge_width=0, **settings):
    """Return an untrained encoder of `width` features. The settings are named as in `distgp.pretrain`."""
    return Encoder(EncoderConfig(**settings), width, edge_width)


def saved_weights(model):
    """Return a saved model's tensors, from the file that docs/formats.md describes."""
    return load_file(Path(model) / "weights.safetensors")
