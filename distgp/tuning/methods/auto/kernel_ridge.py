"""The learner behind `auto`: class prototypes, plus kernel ridge regression on what they get wrong.

An item is several views side by side. With view weights w, prototypes P and the task's labelled items s_j,

    score(z) = trust · cos_w(z, P) + Σ_j α_j (1 + Σ_v w_v k_v(z, s_j)) + bias

Everything is closed-form or a few fixed iterations, and has a leading axis of tasks. Padding never changes a result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.nn.features import unit

#: The kernel is centred on at most this many labelled items; further ones still count in the regression.
CENTRES = 512
#: A refined prototype takes this share from unlabelled items.
PULL = 0.7
#: How much leave-one-out evidence counts against the label-free prior over mixes.
EVIDENCE = 3.0
#: In the estimate of a task's accuracy, the margins on unlabelled items count as much as this many labels.
MARGIN_LABELS = 25


@dataclass(frozen=True)
class View:
    name: str
    width: int
    #: The kernel is exp(−‖a − b‖₁) if set, and exp(−‖a − b‖²/2) otherwise.
    manhattan: bool = False
    #: Whether prototypes see this view, or only the kernel does.
    prototypes: bool = True

    def kernel(self, a: Tensor, b: Tensor) -> Tensor:
        """[tasks, n, m] for `a` [tasks, n, width] or shared [n, width], and `b` [tasks, m, width]."""
        if self.manhattan:
            return torch.cdist(a.expand(len(b), -1, -1), b, p=1).neg_().exp_()
        halves = a.square().sum(-1)[..., None] / 2, b.square().sum(-1)[:, None] / 2
        return _products(a, b).sub_(halves[0]).sub_(halves[1]).clamp_(max=0).exp_()


def _products(a: Tensor, b: Tensor) -> Tensor:
    """a bᵀ for every task; rows that all tasks share are read once."""
    return a @ b.mT if a.dim() == 3 else (b.flatten(0, 1) @ a.T).unflatten(0, b.shape[:2]).mT


class _Ridge:
    """Kernel ridge regression on the first items as centres, which is exact where all items are centres."""

    def __init__(self, kernel: Tensor, real: Tensor, penalty: Tensor) -> None:
        centres = kernel.shape[-1]
        self.real, self.kernel = real, kernel * (real[:, :, None] & real[:, None, :centres])
        full, eye = self.kernel.double(), torch.eye(centres, device=kernel.device)
        # The small diagonal keeps equal items, and padding, from making it singular.
        system = full.mT @ full + penalty * (full[:, :centres] + 1e-3 * eye)
        #: [tasks, centres, items]: coefficients = solver @ targets.
        self.solver = torch.linalg.solve(system, full.mT).float()

    def left_out(self, y: Tensor) -> Tensor:
        """Each item's prediction from all the others, for centred targets y [tasks, items, outputs]."""
        leverage = (self.kernel * self.solver.mT).sum(-1, keepdim=True)
        error = (y - self.kernel @ (self.solver @ y)) / (1 - leverage).clamp(min=1e-4)
        # Leaving an item out moves the mean target away from its own, which would count against every model.
        return y - error + y / (self.real.sum(1) - 1).clamp(min=1)[:, None, None]


@dataclass(frozen=True)
class PrototypeKernelRidge:
    views: tuple[View, ...]
    #: [mixes, views] the weights to choose from, and [mixes] their log prior.
    mixes: Tensor
    prior: Tensor
    #: The weight of the prototypes' cosines, and the largest ridge penalty.
    trust: float
    penalty: float
    #: The factors on scores that give pseudo-labels, and that give probabilities of about the right size.
    sharpness: float
    confidence: float
    #: Whether unlabelled items set the classes' shares.
    shares: bool = False

    def classify(self, z: Tensor, y: Tensor, pool: Tensor, rounds: int) -> Tensors:
        """Fit items z [tasks, n, width] to one-hot labels y [tasks, n, classes]. Padding is zero and comes last.

        `pool` [m, width] holds unlabelled items. With `rounds` > 0 they move the prototypes and set class shares.
        """
        real, counts = y.any(-1), y.sum(1, keepdim=True)
        present, shares = counts > 0, counts / counts.sum(-1, keepdim=True)
        checkable = (y * counts).sum(-1) > 1  # an item that is alone in its class cannot be left out
        centred = (y - shares) * real[..., None]
        fit, ridge = self._start(z, real, centred, checkable)

        metric = self._metric(fit["weights"])
        own, unlabelled, around = self._directions(z), self._directions(pool), self._kernel(fit, pool)
        first = prototypes = _unit_under(y.mT @ own, metric)
        absent = torch.where(present, 0, -torch.inf)
        for turn in range(rounds + 1):
            fit["prototypes"] = self.trust * prototypes * metric
            missed = y - own @ fit["prototypes"].mT
            missed = (missed - missed.sum(-1, keepdim=True) / present.sum(-1, keepdim=True)) * present
            fit["coefficients"] = ridge.solver @ missed
            scores = _products(unlabelled, fit["prototypes"]) + around @ fit["coefficients"] + absent
            if turn < rounds:
                member = (scores * self.sharpness).softmax(-1)
                means = member.mT @ unlabelled / (member.sum(1)[..., None] + 1e-3)
                prototypes = _unit_under(first.lerp(means, PULL), metric)

        bias = self._bias(scores, counts) if rounds and self.shares else torch.zeros_like(counts)
        hits = ((ridge.left_out(centred) + shares + absent).argmax(-1) == y.argmax(-1)) & checkable
        scores = scores[:, :256] + bias
        guess = (scores * self.confidence).softmax(-1).amax(-1).mean(1)
        expected = (hits.sum(1) + MARGIN_LABELS * guess) / (checkable.sum(1) + MARGIN_LABELS)
        expected = expected.maximum(1 / present.sum((1, 2)) + 0.02)
        scale = _scale_for(scores, expected)[:, None, None]
        scaled = {name: fit[name] * scale for name in ("prototypes", "coefficients")}
        return fit | scaled | {"bias": (bias * scale).masked_fill(~present, -1e4), "expected": expected}

    def regress(self, z: Tensor, targets: Tensor, real: Tensor) -> Tensors:
        """Fit targets [tasks, n] where `real`, with the penalty that predicts left-out items best."""
        targets = targets.where(real, 0)[..., None]
        mean = targets.sum(1, keepdim=True) / real.sum(1)[:, None, None]
        centred = (targets - mean) * real[..., None]
        fit, ridge = self._start(z, real, centred, real)
        options = [_Ridge(ridge.kernel, real, self._penalty(real) * factor) for factor in (1, 0.03, 0.2, 5, 25)]
        best = torch.stack([(option.left_out(centred) - centred).square().sum((1, 2)) for option in options]).argmin(0)
        coefficients = torch.stack([option.solver @ centred for option in options])[best, torch.arange(len(z))]
        return fit | {"coefficients": coefficients, "bias": mean, "prototypes": torch.zeros_like(z[:, :1])}

    def scores(self, fit: Tensors, z: Tensor) -> Tensor:
        """[tasks, n, outputs] logits or values for z [n, width] or [tasks, n, width]."""
        linear = _products(self._directions(z), fit["prototypes"])
        return linear + self._kernel(fit, z) @ fit["coefficients"] + fit["bias"]

    def _start(self, z: Tensor, real: Tensor, y: Tensor, checkable: Tensor) -> tuple[Tensors, _Ridge]:
        """Average the mixes by prior and by how well their left-out predictions correlate with the targets."""
        centres = z[:, :CENTRES] * real[:, :CENTRES, None]
        kernels = torch.stack(self._kernels(centres, centres), -1)
        y, counted = y[:, :CENTRES], checkable[:, :CENTRES, None]
        penalty = self._penalty(real)
        guesses = [_Ridge(1 + kernels @ mix, real[:, :CENTRES], penalty).left_out(y) for mix in self.mixes]
        agreement = (unit((torch.stack(guesses) * counted).flatten(2)) * unit((y * counted).flatten(1))).sum(-1).T
        freedom = counted.sum((1, 2)) * ((y != 0).any(1).sum(1) - 1).clamp(min=1)
        weights = (self.prior + EVIDENCE * freedom.sqrt()[:, None] * agreement).softmax(-1) @ self.mixes
        fit = {"weights": weights, "centres": centres}
        return fit, _Ridge(self._kernel(fit, z), real, penalty)

    def _penalty(self, real: Tensor) -> Tensor:
        """The fewer the labels, the more is left to the prototypes."""
        return (8 / real.sum(1)).clamp(0.1, self.penalty)[:, None, None]

    def _bias(self, scores: Tensor, counts: Tensor) -> Tensor:
        """Shift scores from the labels' class shares to the pool's, by EM; less so on few labels."""
        classes, labelled = (counts > 0).sum(-1, keepdim=True), counts.sum(-1, keepdim=True)
        damping = labelled / (labelled + 0.7 * classes)
        bias = torch.zeros_like(counts)
        for _ in range(5):
            found = ((scores + bias) * self.confidence).softmax(-1).mean(1, keepdim=True)
            bias = damping * ((found + 0.1 / classes) / (counts / labelled + 0.1 / classes)).log() / self.confidence
        return bias

    def _split(self, z: Tensor) -> tuple[Tensor, ...]:
        return z.split([view.width for view in self.views], -1)

    def _kernels(self, a: Tensor, b: Tensor) -> list[Tensor]:
        return [view.kernel(*pair) for view, *pair in zip(self.views, self._split(a), self._split(b), strict=True)]

    def _kernel(self, fit: Tensors, z: Tensor) -> Tensor:
        kernels = self._kernels(z, fit["centres"])
        total = torch.ones_like(kernels[0])
        for kernel, weight in zip(kernels, fit["weights"].T, strict=True):
            total.addcmul_(kernel, weight[:, None, None])
        return total

    def _directions(self, z: Tensor) -> Tensor:
        return torch.cat([unit(part) for part in self._split(z)], -1)

    def _metric(self, weights: Tensor) -> Tensor:
        """[tasks, 1, width]: the weight of each column in cos_w."""
        seen = weights * weights.new_tensor([view.prototypes for view in self.views])
        widths = torch.tensor([view.width for view in self.views], device=weights.device)
        return (seen / seen.sum(1, keepdim=True).clamp(min=1e-12)).repeat_interleave(widths, 1)[:, None]


def _unit_under(vectors: Tensor, metric: Tensor) -> Tensor:
    return vectors / (vectors.square() * metric).sum(-1, keepdim=True).sqrt().clamp(min=1e-6)


def _scale_for(scores: Tensor, confidence: Tensor) -> Tensor:
    """The factor on scores [tasks, items, classes] under which their top probability averages `confidence`."""
    low, high = torch.full_like(confidence, -3), torch.full_like(confidence, 6)
    for _ in range(20):
        middle = (low + high) / 2
        unsure = (scores * middle.exp()[:, None, None]).softmax(-1).amax(-1).mean(1) < confidence
        low, high = torch.where(unsure, middle, low), torch.where(unsure, high, middle)
    return low.exp()
