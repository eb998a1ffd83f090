import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel
from torch.nn.functional import one_hot

from distgp.tuning.methods.auto.kernel_ridge import PrototypeKernelRidge, View, _Ridge
from distgp.tuning.methods.auto.smoothness import homophily, shared_directions

VIEWS = (View("a", 3), View("b", 2, manhattan=True))
MACHINE = PrototypeKernelRidge(
    VIEWS, torch.eye(2), torch.zeros(2), trust=2.0, penalty=0.2, sharpness=8.0, confidence=4.0
)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def reference_kernel(a, b, weight):
    return 1 + weight * rbf_kernel(a[:, :3], b[:, :3], 0.5) + (1 - weight) * laplacian_kernel(a[:, 3:], b[:, 3:], 1.0)


def test_without_prototypes_it_is_scikit_learns_kernel_ridge():
    z, queries, y = normal(0, 12, 5), normal(1, 30, 5), one_hot(torch.arange(12) % 3).float()
    learner = dataclasses.replace(MACHINE, trust=0.0)
    fit = learner.classify(z[None], y[None], queries, 0)
    weight = fit["weights"][0, 0].item()
    theirs = KernelRidge(0.2, kernel="precomputed").fit(reference_kernel(z, z, weight), y - 1 / 3)
    expected, ours = theirs.predict(reference_kernel(queries, z, weight)), learner.scores(fit, queries)[0].numpy()
    np.testing.assert_allclose(ours / ours.std(), expected / expected.std(), atol=0.02)  # calibration only scales
    assert learner.scores(fit, queries).softmax(-1).amax(-1).mean() == pytest.approx(fit["expected"][0], abs=1e-3)


@given(seed=st.integers(0, 1000), count=st.integers(3, 12))
def test_left_out_predictions_equal_refitting(seed, count):
    z, y = normal(seed, count, 5), normal(seed + 1, count, 1)
    kernel = torch.from_numpy(reference_kernel(z, z, 0.5)).float()
    ours = _Ridge(kernel[None], torch.ones(1, count, dtype=torch.bool), torch.tensor(0.3)).left_out(y[None])[0]
    for item in range(count):
        rest = torch.arange(count) != item
        refitted = KernelRidge(0.3, kernel="precomputed").fit(kernel[rest][:, rest], y[rest])
        expected = refitted.predict(kernel[item, rest][None]).item() + y[item].item() / (count - 1)
        assert ours[item].item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("view", [0, 1])
def test_the_labels_choose_the_view_that_tells_them(view):
    z, labels = normal(0, 1, 40, 5) / 2, torch.arange(40) % 2
    z[0, :, 3 * view] += 2 * labels - 1
    assert MACHINE.classify(z, one_hot(labels)[None].float(), z[0], 0)["weights"][0, view] > 0.95
    assert MACHINE.regress(z, z[..., 3 * view], torch.ones(1, 40, dtype=torch.bool))["weights"][0, view] > 0.95


def test_unlabelled_items_mend_poor_examples_and_show_the_larger_class():
    truth = (torch.arange(1000) < 100).long()
    pool = (torch.eye(32)[truth] + normal(0, 1000, 32) / 3) / 2
    learner = dataclasses.replace(MACHINE, views=(View("a", 32),), mixes=torch.ones(1, 1), prior=torch.zeros(1))
    chosen = torch.cat([torch.arange(60).view(30, 2), torch.arange(100, 160).view(30, 2)], 1)

    def accuracy(rounds, **settings):
        fit = dataclasses.replace(learner, **settings).classify(
            pool[chosen], one_hot(truth[chosen]).float(), pool, rounds
        )
        return (learner.scores(fit, pool).argmax(-1) == truth).float().mean()

    assert accuracy(0) + 0.01 < accuracy(3) < accuracy(3, shares=True) - 0.01


@pytest.mark.parametrize("signal", [0.25, 1.0])
@pytest.mark.parametrize("planted", [-0.3, 0.0, 0.3, 0.8])
def test_homophily_finds_what_was_planted_however_noisy_the_features(planted, signal):
    random, means = np.random.default_rng(0), normal(0, 4, 64) * signal
    y, own = np.arange(4000) % 4, np.arange(16000) % 4000
    same = random.random(16000) < 1 / 4 + 3 / 4 * planted
    linked = np.where(same, y[own], (y[own] + random.integers(1, 4, 16000)) % 4)
    found = homophily(means[y] + normal(1, 4000, 64), torch.from_numpy(own), means[linked] + normal(2, 16000, 64))
    # The top of the noise is subtracted, not its mean, so the estimate runs high where features are weak.
    assert found.item() == pytest.approx(planted, abs=0.08, rel=0.15)


def test_shared_directions_keep_a_small_shared_column_and_drop_a_large_private_one():
    """The variances are 9 and 1, and 5 is added to each. The shared column is scaled by 6^-½ · (1/6)^½ = 1/6."""
    one = torch.tensor([[3.0, 1], [3, -1], [-3, 1], [-3, -1]])
    other = torch.tensor([[3.0, 1], [-3, -1], [-3, 1], [3, -1]]).repeat(2, 1)
    other[4:, 0] *= -1
    assert shared_directions(one.repeat(2, 1), other).norm(dim=1).tolist() == pytest.approx([0, 1 / 6], abs=0.003)
