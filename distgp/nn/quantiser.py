"""GFT's tree vocabulary: a multi-head vector quantiser on the unit sphere."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from distgp.nn.features import unit
from distgp.sampling import keys


@dataclass(frozen=True)
class Quantised:
    #: [n, heads, width] y, each head's unit-length view of the input; and c, the code nearest to it.
    views: Tensor
    codes: Tensor
    #: [n, heads] the number of that code.
    index: Tensor

    @property
    def straight(self) -> Tensor:
        """y + sg(c − y): the codes' values, with the views' gradients."""
        return self.views + (self.codes - self.views).detach()


class Quantiser(nn.Module):
    """Per head, y = normalise(linear(z)), and c is the unit-length code of highest cosine (Wang et al., NeurIPS 2024).

    Each head's linear map starts at the identity plus noise, because tuning compares z itself with codes.
    """

    def __init__(self, width: int, heads: int, size: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, heads * width)
        self.codes = nn.Parameter(unit(torch.randn(heads, size, width)))
        with torch.no_grad():
            self.project.weight += torch.eye(width).repeat(heads, 1)

    @staticmethod
    def holding(tensors: dict[str, Tensor]) -> "Quantiser":
        """A frozen quantiser from its `state_dict`."""
        heads, size, width = tensors["codes"].shape
        with keys.seeded(0):  # its random weights are replaced at once
            quantiser = Quantiser(width, heads, size)
        quantiser.load_state_dict(tensors, assign=True)
        return quantiser.requires_grad_(False)

    def forward(self, z: Tensor) -> Quantised:
        heads, size, width = self.codes.shape
        views, book = unit(self.project(z).to(self.codes.dtype).unflatten(1, (heads, width))), unit(self.codes)
        with torch.no_grad(), torch.autocast(z.device.type, enabled=False):  # bfloat16 cannot tell close codes apart
            index = (views.transpose(0, 1) @ book.mT).argmax(2).T
        return Quantised(views, book.flatten(0, 1).index_select(0, _flat(index, size)).view_as(views), index)

    def orthogonality(self) -> Tensor:
        """The mean over heads of ‖CCᵀ − I‖² / K²."""
        book = unit(self.codes)
        return (book @ book.mT - torch.eye(book.shape[1], device=book.device)).square().mean()


def _flat(index: Tensor, size: int) -> Tensor:
    return (index + size * torch.arange(index.shape[1], device=index.device)).flatten()


def sum_by_code(values: Tensor, index: Tensor, size: int) -> Tensor:
    """[heads, size, ...]: the sums of [n, heads, ...] values by their [n, heads] codes."""
    sums = values.new_zeros(index.shape[1] * size, *values.shape[2:])
    return sums.index_add_(0, _flat(index, size), values.flatten(0, 1)).unflatten(0, (-1, size))


def usage(counts: Tensor) -> Tensor:
    """The share of codes with any of the [heads, size] counts."""
    return (counts > 0).float().mean()


def perplexity(counts: Tensor) -> Tensor:
    """The exponential of the entropy of each head's counts, averaged over heads."""
    return torch.special.entr(counts / counts.sum(1, keepdim=True).clamp(min=1)).sum(1).exp().mean()


@torch.no_grad()
def fit_quantiser(z: Tensor, heads: int, size: int, generator: torch.Generator, rounds: int = 10) -> dict[str, Tensor]:
    """The tensors of a quantiser for the vectors z: identity maps, and one run of spherical k-means for each head."""
    size, width = min(size, len(z)), z.shape[1]
    seeds = torch.stack([torch.randperm(len(z), generator=generator)[:size] for _ in range(heads)])
    maps = {"project.weight": torch.eye(width).repeat(heads, 1), "project.bias": torch.zeros(heads * width)}
    quantiser = Quantiser.holding(maps | {"codes": unit(z[seeds.to(z.device)])}).to(z.device)
    for _ in range(rounds):
        found = quantiser(z)
        sums = sum_by_code(found.views, found.index, size)
        quantiser.codes.copy_(torch.where(sums.any(2, keepdim=True), unit(sums), quantiser.codes))
    return quantiser.state_dict()
