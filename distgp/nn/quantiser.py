"""GFT's tree vocabulary: a multi-head vector quantiser on the unit sphere."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from distgp.nn.features import unit
from distgp.sampling import keys

KMEANS_ROUNDS = 10


@dataclass(frozen=True)
class Quantised:
    #: Each is [n, heads, width]: every head's unit-length projection of the input, and the code nearest to it.
    y: Tensor
    codes: Tensor
    #: [n, heads] the number of each nearest code.
    index: Tensor

    @property
    def straight_through(self) -> Tensor:
        """The codes' values with the gradients of y, which is y + sg(c − y)."""
        return self.y + (self.codes - self.y).detach()


class Quantiser(nn.Module):
    """Each head maps z to y = normalise(linear(z)), and picks the code of highest cosine (Wang et al., NeurIPS 2024).

    Each head's linear map starts at the identity plus noise, because tuning compares z itself with codes. Without
    `project` it is the identity, and stays so.
    """

    def __init__(self, width: int, heads: int, size: int, project: bool = True) -> None:
        super().__init__()
        self.project = nn.Linear(width, heads * width)
        self.codes = nn.Parameter(unit(torch.randn(heads, size, width)))
        if not project:
            nn.init.zeros_(self.project.weight)
            nn.init.zeros_(self.project.bias)
        with torch.no_grad():
            self.project.weight += torch.eye(width).repeat(heads, 1)
        self.project.requires_grad_(project)
        self._projects = project

    @staticmethod
    def from_state(tensors: dict[str, Tensor]) -> "Quantiser":
        """Return a frozen quantiser with the tensors of a `state_dict`."""
        heads, size, width = tensors["codes"].shape
        with keys.seeded(0):  # its random weights are replaced at once
            quantiser = Quantiser(width, heads, size)
        quantiser.load_state_dict(tensors, assign=True)
        return quantiser.requires_grad_(False)

    def forward(self, z: Tensor) -> Quantised:
        heads, size, width = self.codes.shape
        if self._projects:
            y = unit(self.project(z).to(self.codes.dtype).unflatten(1, (heads, width)))
        else:
            y = unit(z.to(self.codes.dtype))[:, None].expand(-1, heads, -1)
        codebook = unit(self.codes)
        with torch.no_grad(), torch.autocast(z.device.type, enabled=False):  # bfloat16 cannot tell close codes apart
            index = (y.transpose(0, 1) @ codebook.mT).argmax(2).T
        return Quantised(y, codebook.flatten(0, 1).index_select(0, _flat_index(index, size)).view_as(y), index)

    def orthogonality(self) -> Tensor:
        """Return the mean over heads of ‖CCᵀ − I‖² / K², where C holds a head's K codes."""
        codebook = unit(self.codes)
        return (codebook @ codebook.mT - torch.eye(codebook.shape[1], device=codebook.device)).square().mean()


def _flat_index(index: Tensor, size: int) -> Tensor:
    return (index + size * torch.arange(index.shape[1], device=index.device)).flatten()


def sum_by_code(values: Tensor, index: Tensor, size: int) -> Tensor:
    """Return the [heads, size, ...] sums of [n, heads, ...] values, grouped by their [n, heads] codes."""
    sums = values.new_zeros(index.shape[1] * size, *values.shape[2:])
    return sums.index_add_(0, _flat_index(index, size), values.flatten(0, 1)).unflatten(0, (-1, size))


def usage(counts: Tensor) -> Tensor:
    """Return the share of codes that were used, from their [heads, size] counts."""
    return (counts > 0).float().mean()


def perplexity(counts: Tensor) -> Tensor:
    """Return the exponential of the entropy of each head's counts, averaged over heads."""
    return torch.special.entr(counts / counts.sum(1, keepdim=True).clamp(min=1)).sum(1).exp().mean()


def fit_quantiser(
    z: Tensor, heads: int, size: int, generator: torch.Generator, rounds: int = KMEANS_ROUNDS
) -> dict[str, Tensor]:
    """Return the tensors of a quantiser for [n, width] vectors, by k-means from a random start for each head."""
    initial = torch.stack([torch.randperm(len(z), generator=generator)[:size] for _ in range(heads)])
    return refit_quantiser(z, z[initial.to(z.device)], rounds)


@torch.no_grad()
def refit_quantiser(z: Tensor, codes: Tensor, rounds: int = KMEANS_ROUNDS) -> dict[str, Tensor]:
    """Return the tensors of a quantiser for [n, width] vectors: identity maps, and spherical k-means from `codes`."""
    heads, _, width = codes.shape
    identity = {"project.weight": torch.eye(width).repeat(heads, 1), "project.bias": torch.zeros(heads * width)}
    quantiser = Quantiser.from_state(identity | {"codes": unit(codes)}).to(z.device)
    for _ in range(rounds):
        quantised = quantiser(z)
        sums = sum_by_code(quantised.y, quantised.index, codes.shape[1])
        quantiser.codes.copy_(torch.where(sums.any(2, keepdim=True), unit(sums), quantiser.codes))
    return quantiser.state_dict()
