"""Probes on fixed embeddings. Each standardises, searches its penalty and fits on the training rows alone."""

import numpy as np
import torch
from sklearn.linear_model import RidgeCV
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor

from distgp.errors import InputError

#: The SVMs' C, and the ridge penalty.
GRID = tuple(10.0**power for power in range(-3, 4))
INNER_FOLDS = 5
#: Newton's method stops after so many steps, or at a step this small beside the weights.
MAX_STEPS = 100
TOLERANCE = 1e-5
#: Its line search tries this many step lengths: 1, 1/2, 1/4 ...
STEP_LENGTHS = 12


def standardised(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    x = x.astype(np.float64)
    return StandardScaler().fit(x[train]).transform(x)


def svm_weights(x: Tensor, signs: Tensor, cost: float, w: Tensor) -> Tensor:
    """For each row y of the [problems, n] `signs`, the w that minimises ½‖w‖² + C Σ_i max(0, 1 − y_i w·x_i)².

    A sign of 0 leaves the item out. This is LinearSVC's problem; Newton's method solves all folds together and starts
    from the previous C's solution `w`, which a search at every checkpoint needs to cost less than the training.
    """
    lengths = 0.5 ** torch.arange(STEP_LENGTHS, dtype=x.dtype)[:, None, None]
    for _ in range(MAX_STEPS):
        slack = signs.abs() - signs * (w @ x.T)
        in_margin = x.T * (slack > 0)[:, None]
        hessian = 2 * cost * in_margin @ x + torch.eye(x.shape[1], dtype=x.dtype)
        step = torch.linalg.solve(hessian, 2 * cost * (signs * slack.relu()) @ x - w)
        if step.norm(dim=1).le(TOLERANCE * w.norm(dim=1) + 1e-12).all():
            break
        losses = (slack - lengths * (signs * (step @ x.T))).relu().square().sum(2)
        w = w + lengths[:, 0][((w + lengths * step).square().sum(2) / 2 + cost * losses).argmin(0)] * step
    return w


def linear_svm(x: np.ndarray, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A class for every row of `x`, one against the rest, given the `labels` of the rows `train`."""
    if (np.bincount(labels) >= INNER_FOLDS).sum() < 2:
        raise InputError(
            f"experiment: a training part of {len(labels)} graphs is too small for the SVM's search, which needs "
            f"{INNER_FOLDS} of each of two classes. Use more folds, or a larger collection."
        )
    rows = torch.nn.functional.pad(torch.from_numpy(standardised(x, train)), (0, 1), value=1.0)
    classes, index = torch.from_numpy(labels).unique(return_inverse=True)
    held_out = torch.zeros(INNER_FOLDS + 1, len(train), dtype=torch.bool)  # the last fit takes all
    for fold, (_, test) in enumerate(StratifiedKFold(INNER_FOLDS).split(labels, labels)):
        held_out[fold, test] = True
    positives = torch.tensor([1]) if len(classes) == 2 else torch.arange(len(classes))
    signs = (torch.where(index == positives[:, None], 1, -1) * ~held_out[:, None]).flatten(0, 1).double()
    w = rows.new_zeros(len(signs), rows.shape[1])
    predictions = []
    for cost in GRID:
        w = svm_weights(rows[train], signs, cost, w)
        margins = (w @ rows.T).unflatten(0, (len(held_out), len(positives)))
        predictions.append((margins[:, 0] > 0).long() if len(classes) == 2 else margins.argmax(1))
    best = max(predictions, key=lambda y_pred: int(((y_pred[:, train] == index) & held_out).sum()))
    return classes[best[-1]].numpy()


def kernel_svm(x: np.ndarray, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As `linear_svm`, with the kernel exp(−‖a − b‖² / width)."""
    x = standardised(x, train)
    gram = rbf_kernel(x, x[train])
    search = GridSearchCV(SVC(kernel="precomputed", random_state=0), {"C": GRID}, cv=INNER_FOLDS)
    return search.fit(gram[train], labels).predict(gram)


def ridge(x: np.ndarray, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A value for every row of `x`. The penalty is chosen by leaving out one row at a time."""
    x = standardised(x, train)
    return RidgeCV(GRID).fit(x[train], labels).predict(x)
