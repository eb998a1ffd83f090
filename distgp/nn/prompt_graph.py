"""All in One's prompt graph: tokens, the structure among them, and how they are inserted (Sun et al., KDD 2023).

Tokens are [..., T, width]. The leading axes are tasks, or groups of tokens.
"""

import torch
from torch import Tensor

from distgp.nn.encoder import Encoder
from distgp.sampling import keys


def random_tokens(count: int, width: int, *purpose: int | str) -> Tensor:
    """Kaiming-uniform."""
    return (2 * torch.rand(count, width, generator=keys.generator(*purpose)) - 1) * (6 / width) ** 0.5


def learned_structure(pairs: Tensor, count: int) -> Tensor:
    """Symmetric [..., T, T] edge weights σ(a_ij), from one parameter for each of the T(T − 1)/2 pairs."""
    first, second = torch.triu_indices(count, count, 1, device=pairs.device)
    flat = pairs.new_zeros(*pairs.shape[:-1], count * count).index_copy(-1, first * count + second, pairs.sigmoid())
    upper = flat.unflatten(-1, (count, count))
    return upper + upper.mT


def similarity_structure(tokens: Tensor, threshold: float) -> Tensor:
    """[..., T, T]: 1 between different tokens with σ(p_i · p_j) > threshold. It carries no gradient."""
    apart = ~torch.eye(tokens.shape[-2], dtype=torch.bool, device=tokens.device)
    return (((tokens.detach() @ tokens.detach().mT).sigmoid() > threshold) & apart).to(tokens.dtype)


def inserting_weights(x: Tensor, tokens: Tensor, threshold: float) -> Tensor:
    """[..., nodes, T]: w_ik = σ(p_k · x_i) where that exceeds the threshold, else 0."""
    weight = (x @ tokens.mT).sigmoid()
    return weight * (weight > threshold)


def encode_alone(encoder: Encoder, tokens: Tensor, structure: Tensor) -> Tensor:
    """[groups, width]: the mean embedding of each group's tokens, as a graph of their own."""
    groups, count = tokens.shape[:2]
    apart = ~torch.eye(count, dtype=torch.bool, device=tokens.device)
    group, target, source = apart.expand(groups, -1, -1).nonzero().unbind(1)
    edges = torch.stack([source, target]) + group * count
    weight = structure.flatten().index_select(0, edges[1] * count + source)
    return encoder.on_edges(tokens.flatten(0, 1), edges, weight).unflatten(0, (groups, count)).mean(1)
