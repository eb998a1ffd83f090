"""What views learn from the store without labels: means, scales and landmarks. It is saved once, for all tasks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.io.tensors import Tensors, fingerprint
from distgp.nn.features import ROUNDING, deviation, unit
from distgp.nn.inputs import NARROW
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.tuning.base import TunerContext

#: Statistics come from at most this many items.
SAMPLE = 8192
#: A column with less spread than this is constant.
MIN_SPREAD = 1e-5
#: Standardised values are cut off here, so that a rare column does not decide every distance.
MAX_DEVIATIONS = 5.0
#: A kernel's eigenvalues below this share of the largest are rounding noise.
MIN_EIGENVALUE = 1e-6
#: Landmarks for each dimension that is kept of their kernel.
LANDMARKS_PER_DIMENSION = 4

#: From items to [items, width], on the context's device.
Vectors = Callable[[Tensor], Tensor]
#: From [n, width] and [m, width] to [n, m].
Kernel = Callable[[Tensor, Tensor], Tensor]


def gaussian(a: Tensor, b: Tensor) -> Tensor:
    """For standardised columns."""
    return torch.cdist(a, b).square_().div_(-2 * a.shape[1]).exp_()


def laplacian(a: Tensor, b: Tensor) -> Tensor:
    """For standardised columns. Its unit is the mean distance among the landmarks `b`."""
    typical = (b - b.roll(1, 0)).abs().sum(1).mean().clamp(min=MIN_SPREAD)
    return torch.cdist(a, b, p=1).div_(-typical).exp_()


def tanimoto(a: Tensor, b: Tensor) -> Tensor:
    """For counts."""
    products = a @ b.T
    return products / (a.square().sum(1)[:, None] + b.square().sum(1) - products).clamp(min=MIN_SPREAD)


def store_key(graph: Graph) -> Tensor:
    """The store's fingerprint, in a form that is saved with other tensors."""
    return torch.tensor(list(bytes.fromhex(graph.manifest.fingerprint)), dtype=torch.uint8)


def continues(graph: Graph, key: Tensor) -> bool:
    """Whether it is the store of that key, perhaps with appended rows."""
    return graph.manifest.continues(bytes(key.cpu().tolist()).hex())


class Survey:
    """What `state` lacks is fitted and added to it. So one code fits the views, and rebuilds them to predict."""

    def __init__(self, context: TunerContext, state: Tensors, sample: Tensor | None = None) -> None:
        self.context = context
        self.graph = context.graph
        self.state = state
        self._read: dict[str, str] = {}
        #: Items in random order, on the CPU: nodes or graphs, unless others are given.
        self.sample = self._draw() if sample is None else sample
        #: Whether this is the store that was surveyed. On another, only portable views hold.
        self.same_store = self.is_store(self.fitted("store", lambda: store_key(self.graph)))

    def is_store(self, key: Tensor) -> bool:
        return continues(self.graph, key)

    def _draw(self) -> Tensor:
        population = self.graph.graphs if self.context.level == "graph" else self.graph.nodes
        rng = np.random.default_rng(keys.subkey("auto"))
        return torch.from_numpy(rng.choice(population, min(SAMPLE, population), replace=False))

    def fitted(self, name: str, fit: Callable[[], Tensor]) -> Tensor:
        if name not in self.state:
            self.state[name] = fit().to(self.context.device).contiguous()  # as it is saved, so that it rounds alike
        self._read[name] = fingerprint({name: self.state[name]})
        return self.state[name]

    def fingerprint(self) -> str:
        """Of all that the views so far have asked for, for the recipe of a cached array."""
        return digest(self._read)

    def centred(self, name: str, vectors: Vectors, rounding: float = ROUNDING) -> Vectors:
        """Normalised, centred and normalised again; a row of zeros stays so. Narrow ones are `scaled` instead."""
        if vectors(self.sample[:0]).shape[1] <= NARROW:
            return self.scaled(name, vectors)
        mean = self.fitted(f"{name}.mean", lambda: unit(vectors(self.sample)).mean(0))

        def centred(items: Tensor) -> Tensor:
            rows = vectors(items)
            return unit(deviation(unit(rows), mean, rounding)) * rows.any(1, keepdim=True)

        return centred

    def scaled(self, name: str, vectors: Vectors) -> Vectors:
        """Centred, and all divided by one number, for a mean square length of 1."""
        mean = self.fitted(f"{name}.mean", lambda: vectors(self.sample).mean(0))

        def factor() -> Tensor:
            length = deviation(vectors(self.sample), mean).square().sum(1).mean().sqrt()
            return torch.where(length > MIN_SPREAD, 1 / length, 0)

        scale = self.fitted(f"{name}.scale", factor)
        return lambda items: deviation(vectors(items), mean) * scale

    def standardised(self, name: str, vectors: Vectors) -> Vectors:
        def fit() -> Tensor:
            spread, mean = torch.std_mean(vectors(self.sample), 0, correction=0)
            return torch.stack([mean, torch.where(spread > MIN_SPREAD, 1 / spread, 0)])

        mean, scale = self.fitted(f"{name}.columns", fit)
        return lambda items: ((vectors(items) - mean) * scale).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def kernel_features(self, name: str, vectors: Vectors, kernel: Kernel, width: int) -> Vectors:
        """Vectors whose products approximate the kernel, from random landmarks (Williams and Seeger, NeurIPS 2000)."""
        chosen = self.sample[: LANDMARKS_PER_DIMENSION * width]
        landmarks = self.fitted(f"{name}.landmarks", lambda: vectors(chosen).half()).float()

        def fit() -> Tensor:
            values, directions = torch.linalg.eigh(kernel(landmarks, landmarks).double())
            kept = values[-width:]
            return (directions[:, -width:] * torch.where(kept > MIN_EIGENVALUE * kept[-1], kept.rsqrt(), 0)).float()

        basis = self.fitted(f"{name}.basis", fit)
        return self.scaled(name, lambda items: kernel(vectors(items), landmarks) @ basis)
