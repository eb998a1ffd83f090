"""Encoders built in memory, and the weights of saved models."""

import json
import shutil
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


def unsaved(model, folder):
    """Return a copy of a model without its representation, so that all rows are derived from the store."""
    copy = Path(shutil.copytree(model, folder / "unsaved", ignore=shutil.ignore_patterns("representation")))
    record = json.loads((copy / "model.json").read_text())
    record["files"] = {name: file for name, file in record["files"].items() if not name.startswith("representation/")}
    (copy / "model.json").write_text(json.dumps(record))
    return str(copy)
