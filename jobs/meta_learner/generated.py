"""Random graphs of many sorts, each with several sets of labels, on which the meta-learner is trained.

Every setting is drawn anew for each graph. Besides its classes, a graph has communities and topics that say nothing
about them, because the meta-learner has to tell those apart.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.special
from numpy.random import Generator

#: The share of single graphs with each sort of features.
FEATURES = {"none": 0.36, "words": 0.36, "embedding": 0.16, "table": 0.12}


class Generated(NamedTuple):
    #: The arguments of `shard`.
    source: dict[str, pd.DataFrame]
    #: Several ways to label the nodes or the graphs, each as its chance in an episode and its [items] classes.
    labellings: list[tuple[float, np.ndarray]]


def log_uniform(random: Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _groups(random: Generator, items: int, count: int) -> np.ndarray:
    """Divide the items into groups, which may be even or very uneven."""
    shares = random.dirichlet(np.full(count, log_uniform(random, 0.7, 40))) + 0.1 / count
    return random.choice(count, items, p=shares / shares.sum())


def _noisy(random: Generator, groups: np.ndarray, share: float) -> np.ndarray:
    return np.where(random.random(len(groups)) < share, random.permutation(groups), groups)


def _quantiles(random: Generator, values: np.ndarray, noise: float) -> np.ndarray:
    """Cut noisy values into two to five classes."""
    ranks = (values + noise * values.std() * random.normal(size=len(values))).argsort().argsort()
    count = random.choice([2, 2, 3, 4, 5])
    cuts = random.dirichlet(np.full(count, random.choice([3, 1000]))).cumsum()[:-1]
    return np.searchsorted(cuts, ranks / len(values))


def _partners(random: Generator, groups: np.ndarray, wanted: np.ndarray, activity: np.ndarray) -> np.ndarray:
    """Draw a node from each `wanted` group, in proportion to the nodes' activity."""
    order = groups.argsort()
    ends = np.concatenate([[0], activity[order].cumsum()])
    low, high = (ends[np.searchsorted(groups[order], wanted, side)] for side in ("left", "right"))
    return order[(np.searchsorted(ends, random.uniform(low, high)) - 1).clip(0, len(order) - 1)]


def _edges(random: Generator, classes: np.ndarray, small: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return [edges, 2] links, from a mixture of the ways in which nodes find each other."""
    nodes, count = len(classes), classes.max() + 1
    roles = random.normal(size=count) * random.choice([0.1, 0.3, 0.8])
    activity = np.exp(random.uniform(0.4, 1.4) * random.normal(size=nodes) + roles[classes])
    degree = log_uniform(random, 1.5, min(40, nodes / 25))
    src = np.concatenate([np.arange(nodes), random.choice(nodes, int(nodes * degree / 2), p=activity / activity.sum())])
    liked = random.dirichlet(np.full(count, 0.4), count).cumsum(1)
    # In a latent space, each small community lies on a line, and a node links to those that are near it.
    line = np.lexsort([random.random(nodes), small])
    steps = np.ceil(random.exponential(log_uniform(random, 2, 30), len(src))) * random.choice([-1, 1], len(src))
    ways = [
        _partners(random, small, small[src], activity),
        line[(line.argsort()[src] + steps.astype(int)) % nodes],
        _partners(random, classes, classes[src], activity),
        _partners(random, other, other[src], activity),
        _partners(random, classes, (random.random((len(src), 1)) > liked[classes[src]]).sum(1), activity),
        _partners(random, classes * 0, classes[src] * 0, activity),
    ]
    homophily = random.beta(4, 2.6) if random.random() < 0.82 else random.uniform(0, 0.2)
    shares = np.concatenate(
        [homophily * random.dirichlet([2, 1, 0.6]), (1 - homophily) * random.dirichlet([1.8, 0.6, 0.8])]
    )
    dst = np.choose(random.choice(len(ways), len(src), p=shares), ways)
    return np.stack([src, dst], 1)[src != dst]


def _features(random: Generator, sort: str, causes: list[np.ndarray], edges: np.ndarray) -> np.ndarray:
    """Return features that depend on each of the causes, which are groups of the nodes, with a random strength."""
    nodes = len(causes[0])
    width = {"words": random.integers(130, 400), "embedding": random.choice([32, 100, 128])}.get(sort)
    width = int(width or random.integers(4, 30))
    strengths = [1.0, *(log_uniform(random, 0.1, 1.2) for _ in causes[1:])]
    signal = np.zeros((nodes, width))
    for strength, groups in zip(strengths, causes, strict=True):
        signal += strength * random.normal(size=(groups.max() + 1, width))[groups]
    factors = random.normal(size=(nodes, 12))
    adjacency = scipy.sparse.csr_array((np.ones(len(edges)), edges.T), (nodes, nodes))
    factors[:, :6] = (adjacency + adjacency.T) @ factors[:, :6] + factors[:, :6]  # These are shared with neighbours.
    signal += log_uniform(random, 0.08, 0.4) * (factors / factors.std(0)) @ random.normal(size=(12, width))
    signal /= signal.std()
    if sort == "words":
        frequency = random.uniform(0.3, 1.2) * random.normal(size=width)
        lengths = log_uniform(random, 12, 60) * np.exp(random.uniform(0.1, 0.7) * random.normal(size=(nodes, 1)))
        rates = lengths * scipy.special.softmax(frequency + log_uniform(random, 0.7, 1.5) * signal, 1)
        return (random.poisson(rates) > 0).astype(np.float32)
    x = signal + log_uniform(random, 0.15, 0.5) * width**0.4 * random.normal(size=signal.shape)
    if sort == "table":
        x = np.choose(random.integers(3, size=width), [x, np.exp(x / x.std()), x > random.normal(size=width)])
    return x.astype(np.float32)


def single_graph(random: Generator) -> Generated:
    nodes = int(log_uniform(random, 200, 1000) if random.random() < 0.15 else random.uniform(1200, 3000))
    count = min(int(log_uniform(random, 2, 20)), nodes // 50)
    classes = _groups(random, nodes, count)
    parts = int(log_uniform(random, 1, 16))
    small = classes * parts + _groups(random, nodes, parts)
    other, topics = (_groups(random, nodes, random.integers(2, 12)) for _ in range(2))
    edges = _edges(random, classes, small, other)
    degree = np.bincount(edges.ravel(), minlength=nodes)
    sort = random.choice(list(FEATURES), p=list(FEATURES.values()))
    by_edges = 1.0 if sort == "none" else 0.25  # Where there are features, few labels follow from the edges alone.
    labellings = [
        (0.65, _noisy(random, classes, random.uniform(0, 0.2))),
        (0.05 * by_edges, _noisy(random, other, random.uniform(0, 0.2))),
        (0.1 * by_edges, _quantiles(random, np.log1p(degree), random.uniform(0.3, 1.2))),
        (0.03, random.permutation(classes)),
    ]
    for _ in range(3):  # A tag is common in some small communities, and rare elsewhere.
        chances = scipy.special.expit(random.uniform(1, 3) * random.normal(size=count * parts) - random.uniform(1, 4))
        labellings.append(
            (0.03 + 0.03 * by_edges, (random.random(nodes) < chances[small] * degree**0.2 / degree.mean() ** 0.2) * 1)
        )
    table = pd.DataFrame({"id": np.arange(nodes)})
    source = {"edges": pd.DataFrame(edges, columns=["src", "dst"]), "nodes": table}
    if sort != "none":
        x = _features(random, sort, [classes, small, other, topics], edges)
        table["x"] = list(x)
        score = x @ (random.normal(size=x.shape[1]) / (x.std(0) + 0.1))
        around = np.bincount(edges.ravel(), score[edges[:, ::-1].ravel()], nodes) / degree.clip(1)
        labellings.append((0.04, _noisy(random, topics, 0.1)))
        labellings += [(0.1 if sort == "table" else 0.01, _quantiles(random, one, 0.6)) for one in (score, around)]
    return Generated(source, labellings)


def collection(random: Generator) -> Generated:
    """Return small graphs whose size, density and nodes follow from a few hidden factors, as their labels do."""
    graphs = random.integers(200, 1100)
    families = _groups(random, graphs, int(log_uniform(random, 2, 40)))
    factors = random.normal(size=(families.max() + 1, 8))[families]
    factors += log_uniform(random, 0.3, 2) * random.normal(size=factors.shape)
    factors /= factors.std(0)
    sizes = (random.uniform(10, 25) * np.exp(random.uniform(0.15, 0.6) * factors[:, 0])).astype(int) + 3
    graph = np.arange(graphs).repeat(sizes)
    first = (sizes.cumsum() - sizes)[graph]
    place = np.arange(len(graph)) - first
    links = random.poisson(log_uniform(random, 0.1, 3) * np.exp(0.4 * factors[graph, 1])) + 1
    src = np.arange(len(graph)).repeat(links)
    reach = random.geometric(scipy.special.expit(factors[graph[src], 2]).clip(0.05))
    dst = first[src] + (place[src] - reach) % sizes[graph[src]]
    nodes = pd.DataFrame({"id": np.arange(len(graph)), "graph": graph})
    if random.random() < 0.8:
        types = random.integers(3, 30)
        logits = random.uniform(0.1, 0.5) * factors[:, 2:] @ random.normal(size=(6, types)) + random.normal(size=types)
        x = np.eye(types)[(logits[graph] + random.gumbel(size=(len(graph), types))).argmax(1)]
        width = random.choice([0, 0, 3, 12])
        measures = factors[graph] @ random.normal(size=(8, width)) + 6 * random.normal(size=(len(graph), width))
        nodes["x"] = list(np.hstack([x, measures]).astype(np.float32))
    labellings = [
        (0.2, _noisy(random, families % random.integers(2, 7), 0.2)),
        (0.04, random.permutation(families % 2)),
    ]
    for _ in range(4):
        score = factors @ (random.normal(size=8) * random.dirichlet([1.5, *[0.5] * 7]))
        labellings.append((0.2, _quantiles(random, score, log_uniform(random, 0.4, 2))))
    return Generated({"edges": pd.DataFrame({"src": src, "dst": dst})[src != dst], "nodes": nodes}, labellings)
