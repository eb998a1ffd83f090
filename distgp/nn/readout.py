"""Put items' vectors on the floor's footing, with statistics that need no labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import deviation, signed_log

#: A column's variance is raised by this share of the mean one, so that a column which hardly varies stays small.
VARIANCE_FLOOR = 0.1
#: A column with less variance than this is constant.
MIN_VARIANCE = 1e-10


@dataclass(frozen=True)
class Normaliser:
    """Centres [..., width] vectors, and scales them to entries of about 1. Without tensors it changes nothing.

    Sums over graphs grow with their size, so they first get a signed log1p, and then each column has its own scale.
    """

    #: `centre`, and `spread`: one number, or under `log_spread` one for each column.
    tensors: Tensors

    @staticmethod
    def fit(vectors: Tensor, sums: bool) -> "Normaliser":
        variance, centre = torch.var_mean(signed_log(vectors) if sums else vectors, 0, correction=0)
        if not sums:
            return Normaliser({"centre": centre, "spread": (variance.mean() + MIN_VARIANCE).sqrt()})
        typical = variance.sum() / (variance > MIN_VARIANCE).sum().clamp(min=1)
        raised = variance + VARIANCE_FLOOR * typical + MIN_VARIANCE
        size = (variance / raised).mean() + MIN_VARIANCE
        return Normaliser({"centre": centre, "log_spread": (raised * size).sqrt()})

    def __call__(self, vectors: Tensor) -> Tensor:
        if "log_spread" in self.tensors:
            return deviation(signed_log(vectors), self.tensors["centre"]) / self.tensors["log_spread"]
        if "spread" in self.tensors:
            return deviation(vectors, self.tensors["centre"]) / self.tensors["spread"]
        return vectors


UNCHANGED = Normaliser({})
