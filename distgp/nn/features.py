"""Label-free scaling: of a store's features before the encoder, and of items' vectors after it."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from distgp.io.tensors import Tensors, fingerprint
from distgp.ops.derived import Keep, LazyRows, MappedRows, StoredFeatures
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.feature_store import FeatureStore, TensorFeatureStore

Scaling = Literal["scaled", "uncentred", "raw", "constant"]

#: Features wider than this are reduced to it, unless `--svd` says otherwise.
DEFAULT_WIDTH = 128
#: Maps are fitted on at most this many rows of each store.
SAMPLE_ROWS = 32768
#: Wide features count as a table of attributes if most columns are dense, and this share of them is large.
TABLE_SHARE = 0.1
#: A column is large if its root mean square is this many times that of the median column.
UNITS_RATIO = 10
#: In other wide features, a column stands out if its non-zero values are this many times as large as is usual.
OUTSTANDING_RATIO = 2
#: A column that stands out drowns out the others if it adds this share to a row's squared length.
DROWNING_SHARE = 0.05
#: A drowning column is scaled to `COLUMN_SHARE` of a row's squared length, and all together to `ALL_COLUMNS_SHARE`.
COLUMN_SHARE = 0.007
ALL_COLUMNS_SHARE = 0.03
#: log1p bends at 1. If a column's small values are above this, it is divided by their size before the logarithm.
LARGE_UNITS = 10
#: Columns that together hold only this share of the non-zero values may be dropped, such as those of rare atoms.
NEGLIGIBLE_SHARE = 0.001
#: The SVD multiplies by a sparse matrix if at most one entry in this many is non-zero.
SPARSE_ONE_IN = 20
#: The SVD is exact up to this width. Beyond it, it takes `SVD_ROUNDS` rounds of subspace iteration.
EXACT_WIDTH = 1024
SVD_ROUNDS = 6
#: Equal float32 rows can leave a few matrix products this far apart, as a share of their length.
ROUNDING = 1e-6
#: The smallest exponent of a normal float32.
MIN_EXPONENT = -126

#: `Normaliser` raises a column's variance by this share of the mean one, so that a nearly constant column stays small.
VARIANCE_FLOOR = 0.1
#: A column with less variance than this is constant.
CONSTANT_VARIANCE = 1e-10


def signed_log(x: Tensor) -> Tensor:
    """Return sign(x) · ln(1 + |x|), computed so that its slope at 0 is 1."""
    sign = torch.ones_like(x).copysign(x.detach())
    return sign * (sign * x).log1p()


def unit(x: Tensor) -> Tensor:
    """Scale vectors to unit length along the last axis. A zero vector stays zero."""
    return torch.nn.functional.normalize(x, dim=-1, eps=1e-8)


def _near_one(x: Tensor) -> Tensor:
    """Scale each row by the power of two that brings its largest entry near 1, so that its squares fit float32."""
    _, exponent = torch.frexp(x.detach().abs().amax(-1, keepdim=True))
    return x * torch.exp2(-exponent.clamp(min=MIN_EXPONENT).to(x.dtype))


def deviation(x: Tensor, mean: Tensor, rounding: float = ROUNDING) -> Tensor:
    """Return x − mean, but zero for rows that differ from the mean only by rounding.

    Normalising such a row would otherwise turn its noise into a direction.
    """
    difference = x - mean.to(x.device)
    is_noise = difference.detach().norm(dim=-1) < rounding * x.detach().norm(dim=-1)
    return difference.masked_fill_(is_noise[..., None], 0)


@dataclass(frozen=True)
class FeatureMap:
    """A row-wise map of features. Its tensors say what it does, in this order; without any it is the identity.

    - `knee`: x / knee.
    - `logged`, `shift`, `scale`: signed log1p on the marked columns, then (x − shift) · scale.
    - `unit`: unit-length rows.
    - `basis`: x · basis.
    - `constant`: every row becomes this one.
    """

    tensors: dict[str, Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        tensors = {name: tensor.to(x.device) for name, tensor in self.tensors.items()}
        if "knee" in tensors:
            x = x / tensors["knee"]
        if "logged" in tensors:
            x = (torch.where(tensors["logged"], signed_log(x), x) - tensors["shift"]) * tensors["scale"]
        if "unit" in tensors:
            x = unit(_near_one(x))
        if "basis" in tensors:
            x = x @ tensors["basis"]
        return tensors["constant"].expand(len(x), -1) if "constant" in tensors else x

    def width(self, width_in: int) -> int:
        return self(torch.zeros(1, width_in)).shape[1]

    def rows(self, graph: Graph, keep: Keep = LazyRows.stored, name: str = "") -> FeatureStore:
        """Return a store's mapped features. A model's representation may hold them under `name`."""
        return keep(self.lazy_rows(graph).named(name)) if self.tensors else graph.features

    def lazy_rows(self, graph: Graph) -> LazyRows:
        features = StoredFeatures(graph)
        return MappedRows(graph, ["features", fingerprint(self.tensors)], self.width(features.width), self, features)


class RowsInMemory:
    """Feature rows that take the place of a graph when a map is fitted."""

    SPAN_VALUES = Graph.SPAN_VALUES

    def __init__(self, rows: Tensor) -> None:
        self.nodes = len(rows)
        self.features = TensorFeatureStore("", rows)


Sources: TypeAlias = Sequence[Graph | RowsInMemory]


def sample_rows(graphs: Sources) -> Iterator[Tensor]:
    """Yield a sample of the graphs' feature rows in blocks. Every call yields the same sample."""
    for graph in graphs:
        ids = torch.randperm(graph.nodes, generator=keys.generator("feature sample"))[:SAMPLE_ROWS].sort().values
        for block in ids.split(max(1, graph.SPAN_VALUES // graph.features.width)):
            yield graph.features.take(block)


def fit_feature_map(graphs: Sources, width: int | None, scaling: Scaling = "scaled") -> FeatureMap:
    """Fit one map for graphs with the same features. With a `width`, wider ones are reduced and narrower ones padded.

    Narrow features are taken as attributes: every column that is not 0/1 is logged and standardised. Wide ones are
    taken as bags of words or embeddings, which that would harm. They go through `fit_wide_columns`, and their rows
    get unit length before the SVD.
    `uncentred` keeps counts as counts: it divides columns by their size, and drops rare ones if that spares the SVD.
    """
    width_in = graphs[0].features.width
    if scaling == "constant":
        return FeatureMap({"constant": torch.ones(1, width or 1)})
    wide = width_in > (width or DEFAULT_WIDTH)
    if scaling == "uncentred" and wide and width and (basis := _common_columns(graphs, width)) is not None:
        return FeatureMap(_fit_sizes(graphs) | {"basis": basis})
    if scaling == "raw":
        tensors = {}
    elif scaling == "uncentred" and not wide:
        tensors = _fit_sizes(graphs)
    elif wide:
        tensors = fit_wide_columns(graphs)
    else:
        density, non_binary = _column_means(graphs, lambda x: (x != 0, _is_not_binary(x)))
        tensors = _fit_logs(graphs, non_binary > 0, density)
    if width is None or width == width_in:
        return FeatureMap(tensors)
    if not wide:
        return FeatureMap(tensors | {"basis": torch.eye(width_in, width)})
    if scaling != "raw":
        tensors["unit"] = torch.ones(())
    basis, energy = top_directions(graphs, FeatureMap(tensors), width)
    if scaling != "raw" and energy > 0:
        basis = basis * (width / energy) ** 0.5  # entries of about 1
    return FeatureMap(tensors | {"basis": basis})


def _sample_size(graphs: Sources) -> int:
    return sum(min(graph.nodes, SAMPLE_ROWS) for graph in graphs)


def _column_means(graphs: Sources, statistics: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
    """Return the [statistics, width] means, over the sample, of each tensor that `statistics` computes from rows."""
    sums = (torch.stack([values.sum(0).double() for values in statistics(x)]) for x in sample_rows(graphs))
    return reduce(torch.add, sums) / _sample_size(graphs)


def _is_not_binary(x: Tensor) -> Tensor:
    return (x != 0) & (x != 1)


def fit_wide_columns(graphs: Sources) -> dict[str, Tensor]:
    """Return a `FeatureMap`'s tensors that keep a few columns, such as raw counts, from drowning out all the others.

    They must be applied before rows get unit length. Plain bags of words and embeddings need none.
    """
    square, density, non_binary, negative = _column_means(
        graphs, lambda x: (x.double().square(), x != 0, _is_not_binary(x), x < 0)
    )
    is_used = density > 0
    if not is_used.any():
        return {}
    is_attribute = (non_binary > 0) & (density > 0.5)
    is_large = is_attribute & (square > UNITS_RATIO**2 * square[is_used].median())
    if is_attribute.sum() > is_used.sum() / 2 and is_large.sum() > TABLE_SHARE * is_used.sum():
        return _fit_logs(graphs, is_attribute, density)
    # The mean square that each column would have if its non-zero values were of the usual size.
    usual = density * (square / density)[is_used].median()
    stands_out = square > OUTSTANDING_RATIO**2 * usual
    row_square = torch.where(stands_out, usual, square).sum()
    # An embedding's first columns may well be its largest, so a signed column must outweigh all the others.
    drowns = stands_out & (square > row_square * torch.where(negative > 0, 1, DROWNING_SHARE))
    share = min(COLUMN_SHARE, ALL_COLUMNS_SHARE / max(int(drowns.sum()), 1))
    return _fit_logs(graphs, drowns, density, (share * row_square * density).sqrt())


def _fit_logs(graphs: Sources, mask: Tensor, density: Tensor, spread: Tensor | float = 1.0) -> dict[str, Tensor]:
    """Return the tensors that log the marked columns, centre them, and give them the standard deviation `spread`."""
    if not mask.any():
        return {}
    small = _small_values(graphs, density)
    knee = torch.where(mask & (small > LARGE_UNITS), small, 1)
    log_mean, log_square = _column_means(graphs, lambda x: _powers(signed_log(x / knee)))
    std = (log_square - log_mean.square()).clamp(min=0).sqrt()
    varies = (std > ROUNDING * log_square.sqrt()) & (std > 2.0**MIN_EXPONENT)
    scale = torch.where(mask & varies, spread / std, 1)
    tensors = {"logged": mask, "shift": (log_mean * mask).float(), "scale": scale.float()}
    return tensors | ({"knee": knee} if (knee != 1).any() else {})


def _fit_sizes(graphs: Sources) -> dict[str, Tensor]:
    """Return the tensors that give each column's non-zero values a root mean square of 1. A 0/1 column is unchanged."""
    square, density = _column_means(graphs, lambda x: (x.double().square(), x != 0))
    return {"knee": (square / density).sqrt().nan_to_num(1).float()}


def _common_columns(graphs: Sources, count: int) -> Tensor | None:
    """Return the [width, count] basis that picks the most often non-zero columns, or None if the others matter too."""
    (density,) = _column_means(graphs, lambda x: (x != 0,))
    order = density.argsort(descending=True, stable=True)
    if density[order[count:]].sum() > NEGLIGIBLE_SHARE * density.sum():
        return None
    return one_hot(order[:count], len(density)).T.float().contiguous()


def _powers(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.double(), x.double().square()


def _small_values(graphs: Sources, density: Tensor) -> Tensor:
    """Return each column's small size: one standard deviation below the mean of its non-zero values, on a log scale."""
    mean, square = _column_means(graphs, lambda x: _powers(x.abs().log().nan_to_num(neginf=0))) / density
    return (mean - (square - mean.square()).clamp(min=0).sqrt()).exp().float()


def _sparse_sample(graphs: Sources, before: FeatureMap) -> Tensor | None:
    """Return the mapped sample as a sparse matrix, or None if it is dense.

    Its entries gather in two growing buffers. A small tensor for each block would split up the heap, so that the
    memory of the dense blocks could not be used again.
    """
    places, values = array("q"), array("f")
    rows = 0
    for x in map(before, sample_rows(graphs)):
        if x.count_nonzero() > x.numel() / SPARSE_ONE_IN:
            return None
        row, column = x.nonzero(as_tuple=True)
        places.frombytes(torch.stack([rows + row, column], 1).numpy().tobytes())
        values.frombytes(x[row, column].numpy().tobytes())
        rows += len(x)
    indices = torch.from_numpy(np.asarray(places)).view(-1, 2).T
    entries = torch.from_numpy(np.asarray(values))
    return torch.sparse_coo_tensor(indices, entries, (rows, x.shape[1]), check_invariants=False).coalesce()


def top_directions(graphs: Sources, before: FeatureMap, count: int) -> tuple[Tensor, float]:
    """Return the [width, count] top right singular vectors, and the mean squared length of a row's projection on them.

    Each vector's largest entry is positive. Columns past the data's rank are zero.
    """
    width = graphs[0].features.width
    exact = width <= max(EXACT_WIDTH, 2 * count)
    sparse = _sparse_sample(graphs, before)

    def gram_times(q: Tensor) -> Tensor:
        if sparse is not None:
            return sparse.t() @ (sparse @ q)
        return sum((x.T @ (x if exact else x @ q) for x in map(before, sample_rows(graphs))), torch.zeros_like(q))

    if exact:
        q = torch.eye(width)
    else:  # with as many spare directions as wanted ones
        q = torch.randn(width, 2 * count, generator=keys.generator("svd"))
        for _ in range(SVD_ROUNDS):
            q = torch.linalg.qr(gram_times(q)).Q
    values, vectors = torch.linalg.eigh((q.T @ gram_times(q)).double())
    values = values.flip(0)[:count]
    basis = q @ vectors.flip(1)[:, :count].float()
    basis = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign() * (values > 1e-6 * values[0])
    energy = float(values.sum()) / _sample_size(graphs)
    return torch.nn.functional.pad(basis, (0, count - basis.shape[1])).contiguous(), energy


@dataclass(frozen=True)
class Normaliser:
    """Centres [..., width] vectors, and scales them to entries of about 1. Without tensors it changes nothing.

    Sums over graphs grow with their size, so they first get a signed log1p, and then each column has its own scale.
    """

    #: It holds `centre`, and either `spread`, which is one number, or `log_spread`, which has one for each column.
    tensors: Tensors

    @staticmethod
    def fit(vectors: Tensor, sums: bool) -> "Normaliser":
        """Fit a normaliser to [n, width] vectors. `sums` says that they are sums over whole graphs."""
        variance, centre = torch.var_mean(signed_log(vectors) if sums else vectors, 0, correction=0)
        if not sums:
            return Normaliser({"centre": centre, "spread": (variance.mean() + CONSTANT_VARIANCE).sqrt()})
        typical = variance.sum() / (variance > CONSTANT_VARIANCE).sum().clamp(min=1)
        raised = variance + VARIANCE_FLOOR * typical + CONSTANT_VARIANCE
        size = (variance / raised).mean() + CONSTANT_VARIANCE
        return Normaliser({"centre": centre, "log_spread": (raised * size).sqrt()})

    def __call__(self, vectors: Tensor) -> Tensor:
        if "log_spread" in self.tensors:
            return deviation(signed_log(vectors), self.tensors["centre"]) / self.tensors["log_spread"]
        if "spread" in self.tensors:
            return deviation(vectors, self.tensors["centre"]) / self.tensors["spread"]
        return vectors


UNCHANGED = Normaliser({})
