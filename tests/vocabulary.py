"""GFT's worked example: one head, an identity projection, three codes and four trees."""

import torch

from distgp.nn.quantiser import Quantiser

TREES = torch.tensor([[4.0, 1], [1, 1], [-1, 2], [3, 4]])


def example_quantiser():
    codes = torch.tensor([[[1, 0], [0, 1], [0.6, 0.8]]])
    return Quantiser.from_state({"codes": codes, "project.weight": torch.eye(2), "project.bias": torch.zeros(2)})
