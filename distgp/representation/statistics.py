"""Label-free vectors of items, and the means, scales and landmarks with which they are brought into shape."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.formats.manifest import Level
from distgp.io.tensors import Tensors, fingerprint, under
from distgp.nn.features import ROUNDING, deviation, unit
from distgp.nn.inputs import NARROW
from distgp.ops.standardising import MIN_SPREAD, fit_standardiser, inverse_spread, standardised
from distgp.representation.context import ModelOnGraph
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.tasks.items import Items

#: Statistics come from at most this many items.
SAMPLE = 8192
#: Standardised values are cut off here, so that a rare column does not decide every distance.
MAX_DEVIATIONS = 5.0
#: A kernel's eigenvalues below this share of the largest are rounding noise.
MIN_EIGENVALUE = 1e-6
#: A kernel has this many landmarks for each of its dimensions that is kept.
LANDMARKS_PER_DIMENSION = 4
#: Equal directions can be this far apart once they are rounded to float16.
HALF_ROUNDING = torch.finfo(torch.float16).eps
#: The name of the statistic that says which store the others were fitted on.
STORE = "store"

#: A function from n items to their [n, width] rows, on the context's device.
Rows = Callable[[Items], Tensor]
#: A function from [n, width] and [m, width] rows to their [n, m] similarities.
Kernel = Callable[[Tensor, Tensor], Tensor]
#: The models that suit some vectors. The screened ones are for wide tables in which few columns matter.
Suits = Literal["linear", "trees", "forest", "kernel", "screened ridge", "screened trees"]


class Projection(NamedTuple):
    """How some vectors are restored from the joint projection of all: as `rows(items) @ restore`."""

    rows: Rows
    restore: Tensor


@dataclass(frozen=True)
class Vectors:
    """One way to describe items by numbers, which the default tuner turns into one of its views.

    Attributes:
        name: Its name in saved prompts. Users are shown the part before the first underscore, which is its family.
        prior: Its weight before any label is seen. The vectors of a family divide one weight among them.
        portable: Whether its columns mean the same on another store.
        rows: Returns the vectors of some items. For linear models they are centred on the store, and about 1 long.
        suits: The models that learn from it.
        clustered: Whether a class tends to be one cluster of the vectors. If not, as for assays, prototypes mislead.
        discriminates: Whether a discriminant pays, as it does where the vectors have many directions.
        knows_outcomes: Whether it was pretrained on the time after the labels, so that its scores prove nothing.
        projection: The joint projection that `rows` restores them from, if any.
    """

    name: str
    prior: float
    portable: bool
    rows: Rows
    suits: Suits = "linear"
    clustered: bool = True
    discriminates: bool = True
    knows_outcomes: bool = False
    projection: Projection | None = None


def gaussian(a: Tensor, b: Tensor) -> Tensor:
    """Return the Gaussian kernel of rows of standardised columns."""
    return torch.cdist(a, b).square_().div_(-2 * a.shape[1]).exp_()


def laplacian(a: Tensor, b: Tensor) -> Tensor:
    """Return the Laplacian kernel of standardised rows, whose unit is the mean distance among the landmarks `b`."""
    typical = (b - b.roll(1, 0)).abs().sum(1).mean().clamp(min=MIN_SPREAD)
    return torch.cdist(a, b, p=1).div_(-typical).exp_()


def tanimoto(a: Tensor, b: Tensor) -> Tensor:
    """Return the Tanimoto kernel of rows of counts."""
    products = a @ b.T
    return products / (a.square().sum(1)[:, None] + b.square().sum(1) - products).clamp(min=MIN_SPREAD)


def store_key(graph: Graph) -> Tensor:
    """Return the store's fingerprint in a form that can be saved with other tensors."""
    return torch.tensor(list(bytes.fromhex(graph.manifest.fingerprint)), dtype=torch.uint8)


def continues(graph: Graph, key: Tensor) -> bool:
    """Return whether the graph is the store of that `store_key`, perhaps with appended rows."""
    return graph.manifest.continues(bytes(key.cpu().tolist()).hex())


def sample_items(context: ModelOnGraph) -> Items:
    """Return a random sample of the store's graphs at that level, and otherwise of its nodes."""
    level: Level = "graph" if context.level == "graph" else "node"
    count = context.graph.graphs if level == "graph" else context.graph.nodes
    return Items(level, np.random.default_rng(keys.subkey("auto")).choice(count, min(SAMPLE, count), replace=False))


@dataclass(frozen=True)
class Statistics:
    """What is learned of a store without labels. It is saved once, for all tasks.

    A statistic that `state` lacks is fitted and added to it. So the same code builds the vectors for tuning, and
    builds them again for predicting.

    Attributes:
        context: The model and the graph.
        state: The tensors that have been fitted so far.
        sample: The items that statistics are fitted on, in random order.
        prefix: What stands before the name of each of these statistics in `state`.
    """

    context: ModelOnGraph
    state: Tensors
    sample: Items
    prefix: str = ""

    def fitted(self, name: str, fit: Callable[[], Tensor]) -> Tensor:
        """Return the statistic of this name, which `fit` computes if it is not there yet."""
        if (key := self.prefix + name) not in self.state:
            self.state[key] = fit().to(self.context.device).contiguous()  # as it is saved, so that it rounds alike
        return self.state[key]

    def is_own_store(self) -> bool:
        """Return whether the graph is the store that the statistics are of. On another, only portable vectors hold."""
        return continues(self.context.graph, self.fitted(STORE, lambda: store_key(self.context.graph)))

    def fingerprint(self, *names: str) -> str:
        """Return a hash of the statistics of the vectors with these names, for the key of a cached array."""
        return digest([fingerprint(under(self.prefix + name, self.state)) for name in names])

    def centred(self, name: str, rows: Rows, rounding: float = ROUNDING) -> Rows:
        """Return the rows normalised, centred and normalised again. Zeros stay zeros, and narrow rows are `scaled`."""
        if rows(self.sample[:0]).shape[1] <= NARROW:
            return self.scaled(name, rows)
        mean = self.fitted(f"{name}.mean", lambda: unit(rows(self.sample)).mean(0))
        return lambda items: centred_directions(rows(items), mean, rounding)

    def scaled(self, name: str, rows: Rows) -> Rows:
        """Return the rows centred, and all divided by the one number that gives them a mean square length of 1."""
        mean = self.fitted(f"{name}.mean", lambda: rows(self.sample).mean(0))

        def factor() -> Tensor:
            return inverse_spread(deviation(rows(self.sample), mean).square().sum(1).mean().sqrt())

        scale = self.fitted(f"{name}.scale", factor)
        return lambda items: deviation(rows(items), mean) * scale

    def standardised(self, name: str, rows: Rows) -> Rows:
        """Return the rows with each column standardised by itself."""
        mean, scale = self.fitted(f"{name}.columns", lambda: torch.stack(fit_standardiser(rows(self.sample))))
        return lambda items: standardised(rows(items), mean, scale, MAX_DEVIATIONS)

    def kernel_features(self, name: str, rows: Rows, kernel: Kernel, width: int) -> Rows:
        """Return `width` columns whose products approximate a kernel of the rows.

        This is the Nyström method, with random landmarks (Williams and Seeger, NeurIPS 2000).
        """
        chosen = self.sample[: LANDMARKS_PER_DIMENSION * width]
        landmarks = self.fitted(f"{name}.landmarks", lambda: rows(chosen).half()).float()

        def fit() -> Tensor:
            values, directions = torch.linalg.eigh(kernel(landmarks, landmarks).double())
            kept = values[-width:]
            return (directions[:, -width:] * torch.where(kept > MIN_EIGENVALUE * kept[-1], kept.rsqrt(), 0)).float()

        basis = self.fitted(f"{name}.basis", fit)
        return self.scaled(name, lambda items: kernel(rows(items), landmarks) @ basis)


def centred_directions(x: Tensor, mean: Tensor, rounding: float = ROUNDING) -> Tensor:
    """Return the directions in which the [n, width] rows' own directions lie from a mean. Zeros stay zeros."""
    return unit(deviation(unit(x), mean, rounding)) * x.any(1, keepdim=True)
