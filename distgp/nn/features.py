"""The label-free map from a store's features to an encoder's input: scaling, then SVD."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from distgp.io.tensors import fingerprint
from distgp.nn.inference import map_rows
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore

Inputs = Literal["scaled", "raw", "constant"]

#: Features wider than this are reduced to it, unless `--svd` says otherwise.
DEFAULT_WIDTH = 128
#: Maps are fitted on at most this many rows of each store.
SAMPLE_ROWS = 32768


def signed_log(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def unit(x: Tensor) -> Tensor:
    """Unit length along the last axis; zero stays zero."""
    return torch.nn.functional.normalize(x, dim=-1, eps=1e-8)


@dataclass(frozen=True)
class FeatureMap:
    """Its tensors say what it does, in this order; without any it is the identity.

    - `logged`, `shift`, `scale`: signed log1p on the marked columns, then (x − shift) · scale.
    - `unit`: unit-length rows.
    - `basis`: x · basis.
    - `constant`: every row becomes this one.
    """

    tensors: dict[str, Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        own = {name: tensor.to(x.device) for name, tensor in self.tensors.items()}
        if "logged" in own:
            x = (torch.where(own["logged"], signed_log(x), x) - own["shift"]) * own["scale"]
        if "unit" in own:
            x = unit(x)
        if "basis" in own:
            x = x @ own["basis"]
        return own["constant"].expand(len(x), -1) if "constant" in own else x

    def width(self, width_in: int) -> int:
        return self(torch.zeros(1, width_in)).shape[1]

    def rows(self, graph: Graph) -> FeatureStore:
        if not self.tensors:
            return graph.features
        return map_rows(
            graph, ["features", fingerprint(self.tensors)], self.width(graph.features.width), self, graph.features
        )


def sample_rows(graphs: Sequence[Graph]) -> Iterator[Tensor]:
    """Blocks of feature rows: the same sample on every call."""
    for graph in graphs:
        ids = torch.randperm(graph.nodes, generator=keys.generator("feature sample"))[:SAMPLE_ROWS].sort().values
        for block in ids.split(max(1, graph.SPAN_VALUES // graph.features.width)):
            yield graph.features.take(block)


def fit_feature_map(graphs: Sequence[Graph], width: int | None, inputs: Inputs = "scaled") -> FeatureMap:
    """One map for graphs with the same features. With a `width`, wider features are reduced and narrower ones padded.

    Narrow features are taken as attributes: every column that is not 0/1 is logged and standardised. Wide ones are
    taken as bags of words or embeddings, which that would harm, so their rows get unit length before the SVD.
    """
    given = graphs[0].features.width
    if inputs == "constant":
        return FeatureMap({"constant": torch.ones(1, width or 1)})
    wide = given > (width or DEFAULT_WIDTH)
    tensors = _fit_columns(graphs, wide) if inputs == "scaled" else {}
    if width is None:
        return FeatureMap(tensors)
    if not wide:
        return FeatureMap(tensors | ({"basis": torch.eye(given, width)} if given < width else {}))
    if inputs == "scaled":
        tensors["unit"] = torch.ones(())
    basis, energy = top_directions(graphs, FeatureMap(tensors), width)
    if inputs == "scaled" and energy > 0:
        basis = basis * (width / energy) ** 0.5  # entries of about 1
    return FeatureMap(tensors | {"basis": basis})


def _fit_columns(graphs: Sequence[Graph], wide: bool) -> dict[str, Tensor]:
    count, sums = 0, torch.zeros(5, graphs[0].features.width, dtype=torch.float64)
    for block in sample_rows(graphs):
        logged, present = signed_log(block).double(), block != 0
        columns = (logged, logged.square(), block.double().square(), present, present & (block != 1))
        count, sums = count + len(block), sums + torch.stack([column.sum(0).double() for column in columns])
    mean, square, power, density, other = sums / count
    chosen = other > 0
    if wide:  # only a table of attributes in very different units is rescaled
        chosen &= density > 0.5
        if not chosen.any() or power[chosen].max() < 900 * power[density > 0].median():
            return {}
    if not chosen.any():
        return {}
    spread = (square - mean.square()).clamp(min=0).sqrt()
    scale = torch.where(chosen & (spread > 1e-6), 1 / spread, 1)
    return {"logged": chosen, "shift": (mean * chosen).float(), "scale": scale.float()}


def top_directions(graphs: Sequence[Graph], before: FeatureMap, count: int) -> tuple[Tensor, float]:
    """The top right singular vectors as [width, count], and the mean squared length of a row's projection on them.

    Each vector's largest entry is positive. Columns past the data's rank are zero.
    """
    width = graphs[0].features.width
    rows, sparse, dense = 0, [], False
    for block in sample_rows(graphs):
        rows += len(block)
        dense = dense or bool((block := before(block)).count_nonzero() > block.numel() / 20)
        sparse += [] if dense else [block.to_sparse()]
    held = None if dense else torch.cat(sparse).coalesce()

    def gram_times(q: Tensor) -> Tensor:
        if held is not None:
            return held.t() @ (held @ q)
        return sum((x.T @ (x if q.shape[1] == width else x @ q) for x in map(before, sample_rows(graphs))), 0 * q)

    q = torch.eye(width) if width <= max(1024, 2 * count) else None
    if q is None:  # subspace iteration, with as many spare directions as wanted ones
        q = torch.randn(width, 2 * count, generator=keys.generator("svd"))
        for _ in range(6):
            q = torch.linalg.qr(gram_times(q)).Q
    values, vectors = torch.linalg.eigh((q.T @ gram_times(q)).double())
    values, basis = values.flip(0)[:count], q @ vectors.flip(1)[:, :count].float()
    basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign() * (values > 1e-6 * values[0])
    return torch.nn.functional.pad(basis, (0, count - basis.shape[1])).contiguous(), float(values.sum()) / rows
