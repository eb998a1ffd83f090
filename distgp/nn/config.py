"""An encoder's settings."""

from typing import Literal

from pydantic import Field

from distgp.config import Config


class EncoderConfig(Config):
    encoder: str = "gcn"
    hidden: int = Field(128, gt=0, le=16384)
    layers: int = Field(2, gt=0, le=32)
    #: For gat and transformer; the greatest common divisor of this and `hidden` is used.
    heads: int = Field(4, gt=0)
    norm: Literal["none", "batch", "layer"] = "none"
    activation: Literal["relu", "prelu", "elu"] = "relu"
    dropout: float = Field(0.0, ge=0, lt=1)
    #: Whether the activation also follows the last layer.
    activate_last: bool = False
    #: Whether the embedding joins the outputs of all layers, or is the last one's.
    concat: bool = False
    #: For gcn, sage and gin: pass each neighbour's row through ReLU before it is summed.
    relu_messages: bool = False
    #: Whether the embedding is the node's own input plus a correction from the layers, which starts at zero.
    residual: bool = False
    #: Multiplies that correction, and so sets how fast training can move the embedding away from the input.
    correction_scale: float = Field(1.0, gt=0)
