"""The task of `tune --links` and its tuner.

The tuner hides some edges from the index, and trains a small network to recognise them by their features. That network
then scores any pair of nodes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.io.tensors import Tensors
from distgp.nn import optim
from distgp.ops import csr
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.reader import Store
from distgp.tasks.items import Items
from distgp.tasks.links import LINK
from distgp.tasks.metrics import Evidence, TaskScores, calibration_bins
from distgp.tasks.population import Population
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Examples, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, ValidatedPrompt
from distgp.tuning.links.index import FEATURES, LinkIndex, Links
from distgp.tuning.links.recency import RECENT_POPULARITY
from distgp.tuning.methods import baseline

_indices: WeakKeyDictionary[Graph, LinkIndex] = WeakKeyDictionary()
#: The share of the edges that is hidden for training, and also for scoring if the store holds none out.
HIDDEN_SHARE = 0.15
#: On a small graph, other edges are hidden in turn until the network has this many links or has had this many draws.
ENOUGH_LINKS = 8000
MAX_DRAWS = 4
#: The most sources that one draw learns from, and that are scored.
SOURCES = 3000
#: The length of the lists that are scored.
TOP = 10
#: The network's size and training. The weight decay is strong, because a small graph has few links to learn from.
HIDDEN = 32
STEPS = 600
LEARNING_RATE = 0.02
WEIGHT_DECAY = 0.3
#: The numbers of hidden links and of other pairs in one step.
LINKS_PER_BATCH = 256
OTHERS_PER_BATCH = 1792
#: With fewer hidden links than this, the network is not trained, and keeps the weights and the bias below.
MIN_LINKS = 100
PRIOR = {name: 1.5 for name in FEATURES if name.endswith("_relative")} | {"target_links": 0.1, RECENT_POPULARITY: 1.0}
PRIOR_BIAS = -5.0
#: The number of random targets that are added to a source's candidates, so that any pair gets a fair score.
RANDOM_TARGETS = 16
#: A feature with a smaller standard deviation than this counts as constant.
MIN_SPREAD = 1e-4


@dataclass(frozen=True)
class Candidates:
    """Training pairs for the network, with their [n, features] and whether each is a hidden link."""

    features: Tensor
    is_link: Tensor
    #: For each pair, the log of the number of non-links that a pair which is sampled like it stands for.
    offset: Tensor


def examples(
    index: LinkIndex, hidden: csr_array, sources: np.ndarray, rng: np.random.Generator
) -> Iterator[Candidates]:
    """Yield training pairs for the sources: their candidates, all their `hidden` links, and some random targets."""
    targets = index.popular
    for block in index.blocks(sources):
        rows = np.arange(len(block.sources)).repeat(RANDOM_TARGETS)
        random = csr.from_pairs(np.stack([rows, rng.choice(targets, len(rows))], 1), block.taken.shape)
        candidates = block.candidates(0)
        pattern = csr.largest(candidates + random + hidden[block.sources], hidden.shape[1], block.taken)
        is_drawn = csr.values_at(candidates, pattern) == 0
        offset = math.log(max(len(targets) / RANDOM_TARGETS, 1)) * torch.from_numpy(is_drawn)
        is_link = csr.values_at(hidden[block.sources], pattern) > 0
        yield Candidates(block.features(pattern), torch.from_numpy(is_link), offset)


def link_logits(weights: Tensors, features: Tensor) -> Tensor:
    """Return the network's [n] log odds for the [n, features] of pairs."""
    x = (features - weights["mean"]) * weights["scale"]
    hidden = torch.nn.functional.silu(torch.addmm(weights["hidden_bias"], x, weights["hidden"]))
    return hidden @ weights["output"] + x @ weights["linear"] + weights["bias"]


def fit_ranker(parts: list[Candidates], seed: int, names: Sequence[str] = FEATURES) -> Tensors:
    """Train the network, and return its weights. `names` are those of the features."""
    generator = keys.generator(seed, "link ranker")
    weights = {
        "hidden": torch.randn(len(names), HIDDEN, generator=generator) / len(names) ** 0.5,
        "hidden_bias": torch.zeros(HIDDEN),
        "output": torch.zeros(HIDDEN),
        "linear": torch.tensor([PRIOR.get(name, 0.0) for name in names]),
        "bias": torch.tensor(PRIOR_BIAS),
    }
    is_link = torch.cat([torch.zeros(0, dtype=torch.bool), *(part.is_link for part in parts)])
    links = is_link.nonzero()[:, 0]
    others = (~is_link).nonzero()[:, 0]
    if min(len(links), len(others)) < MIN_LINKS:
        return weights | {"mean": torch.zeros(len(names)), "scale": torch.ones(len(names))}
    features = torch.cat([part.features for part in parts]).contiguous()
    spread, mean = torch.std_mean(features, 0)
    standardiser = {"mean": mean, "scale": torch.where(spread > MIN_SPREAD, 1 / spread, 0)}
    weights["linear"] *= spread
    # Batches hold more links than the data, which this offset makes up for.
    oversampling = math.log(LINKS_PER_BATCH / len(links) * len(others) / OTHERS_PER_BATCH)
    offset = torch.cat([part.offset for part in parts]) + oversampling
    decayed = [tensor.requires_grad_() for name, tensor in weights.items() if name != "bias"]
    groups = [{"params": decayed}, {"params": [weights["bias"].requires_grad_()], "weight_decay": 0.0}]
    optimiser = optim.adamw(groups, LEARNING_RATE, WEIGHT_DECAY)
    for step in range(STEPS):
        for group in optimiser.param_groups:
            group["lr"] = LEARNING_RATE * (1 - step / STEPS)
        sizes = ((links, LINKS_PER_BATCH), (others, OTHERS_PER_BATCH))
        batch = torch.cat([rows[torch.randint(len(rows), (size,), generator=generator)] for rows, size in sizes])
        logits = link_logits(weights | standardiser, features[batch]) + offset[batch]
        optim.minimise(optimiser, torch.nn.functional.binary_cross_entropy_with_logits(logits, is_link[batch].float()))
    return {name: tensor.detach() for name, tensor in weights.items()} | standardiser


def learn_and_score(store: Store, seed: int) -> tuple[Tensors, TaskScores]:
    """Return the network's weights for a store, and its scores on edges that it has not learned from."""
    rng = np.random.default_rng(keys.subkey(seed, "links"))
    links = Links(store)
    known = links.known()
    if store.manifest.held_out:
        tested = links.matrix(links.pairs("held-out"))
    else:
        known, tested = _hide(links, known, rng)
    index = LinkIndex.of_store(store) if store.manifest.held_out else LinkIndex(links, known)
    weights = fit_ranker(_examples(links, known, rng), seed, index.features)
    return weights, _score(weights, index, tested, rng)


def _hide(links: Links, pairs: np.ndarray, rng: np.random.Generator, draw: int = 0) -> tuple[np.ndarray, csr_array]:
    """Split links into the [n, 2] pairs that stay and a matrix of the hidden ones.

    In a directed graph, the reverse of a hidden link may stay. In a timed store the latest new links are hidden, and
    each further `draw` hides an earlier period.
    """
    if links.store.manifest.time is None:
        is_hidden = rng.random(len(pairs)) < HIDDEN_SHARE
        return pairs[~is_hidden], links.matrix(pairs[is_hidden])
    stop = round(len(pairs) * (1 - HIDDEN_SHARE / 2) ** draw)
    start = round(stop * (1 - HIDDEN_SHARE))
    return pairs[:start], (links.matrix(pairs[start:stop]) > links.matrix(pairs[:start])).astype(np.float32)


def _sources_of(hidden: csr_array, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.permutation(np.flatnonzero(np.diff(hidden.indptr)))[:SOURCES])


def _examples(links: Links, pairs: np.ndarray, rng: np.random.Generator) -> list[Candidates]:
    parts: list[Candidates] = []
    for draw in range(MAX_DRAWS):
        shown, hidden = _hide(links, pairs, rng, draw)
        index = LinkIndex(links, shown)
        if index.recency:  # A node that has not appeared yet is never recommended.
            hidden = csr.scaled(hidden, columns=index.recency.has_appeared.astype(np.float32))
            hidden.eliminate_zeros()
        parts += examples(index, hidden, _sources_of(hidden, rng), rng)
        if sum(int(part.is_link.sum()) for part in parts) >= ENOUGH_LINKS:
            break
    return parts


def _score(weights: Tensors, index: LinkIndex, tested: csr_array, rng: np.random.Generator) -> TaskScores:
    """Score the top lists of the sources that have a tested link. The baseline is the best simple rule on those."""
    sources = _sources_of(tested, rng)
    if not len(sources):
        return TaskScores({})
    similarity = "common_log" if "common" in index.products else "like_targets_log"
    baselines = ["target_links", similarity, *[RECENT_POPULARITY] * bool(index.recency)]
    hits: list[np.ndarray] = []
    stated = []
    came_true = []
    for block in index.blocks(sources):
        pattern = block.candidates(TOP)
        features = block.features(pattern)
        rules = [link_logits(weights, features), *(features[:, index.features.index(name)] for name in baselines)]
        lists = [csr.largest(csr.with_values(pattern, rule.numpy()), TOP) for rule in rules]
        found = [csr.with_values(top, csr.values_at(tested[block.sources], top)) for top in lists]
        hits.append(np.stack([one.sum(1) for one in found]))
        stated.append(torch.from_numpy(lists[0].data).sigmoid().numpy())
        came_true.append(found[0].data > 0)
    own, *simple = np.concatenate(hits, 1).astype(np.float64)
    wanted = np.diff(tested.indptr)[sources]
    scores = {}
    for prefix, counts in (("", own), ("baseline_", max(simple, key=np.sum))):
        scores[f"{prefix}precision_{TOP}"] = float(counts.mean() / TOP)
        scores[f"{prefix}recall_{TOP}"] = float((counts / wanted).mean())
    free = len(index.popular) - np.diff(index.matrix.indptr)[sources]
    by_chance = float((wanted * np.minimum(TOP / np.maximum(free - 1, 1), 1)).sum())
    # Hits by chance are roughly Poisson. Adding 1 to their variance keeps one lucky hit from counting as proof.
    evidence = Evidence((own.sum() - by_chance) / len(sources), len(sources) ** 2 / (by_chance + 1))
    return TaskScores(scores, None, calibration_bins(np.concatenate(stated), np.concatenate(came_true)), evidence)


def index_of(graph: Graph) -> LinkIndex:
    """Return the link index of a graph, which is built once per process."""
    if graph not in _indices:
        _indices[graph] = LinkIndex.of_store(graph.store)
    return _indices[graph]


def check_linkable(store: Store) -> None:
    """Refuse a store in which links cannot be recommended."""
    if store.manifest.tables:
        raise InputError(
            f"{store.location} has several kinds of link. To recommend those of one table, shard it as an edge list: "
            "--edges FILE --src COLUMN --dst COLUMN --kinds A,B --time COLUMN."
        )
    if store.manifest.graphs:
        raise InputError(f"{store.location} is a collection of graphs, and links are recommended within a single one.")
    if not store.manifest.edges:
        raise InputError(f"{store.location} has no edges to recommend links from.")


class OwnLinks(TaskSource):
    """The one task of recommending new links. Its labels are the store's edges, which its tuner reads by itself."""

    level = "edge"
    links = "edges"
    scored = False

    def __init__(self, store: Store) -> None:
        check_linkable(store)
        manifest = store.manifest
        self.names = [LINK]
        self.sizes = [manifest.edges if manifest.directed else manifest.edges // 2]
        self.class_counts = [2]
        self.fingerprint = manifest.fingerprint
        self.population = Population(store, "edge")
        self.timed = bool(manifest.time)
        tested = f"{'the latest' if manifest.time else 'a random'} {HIDDEN_SHARE:.0%} of the edges"
        if manifest.held_out:
            tested = "the store's held-out edges"
        self.notes = [
            f"Each source's top {TOP} is scored on {tested}, which nothing has learned from.",
            f"The baseline is {baseline.description(manifest, 'edge')}{', or recent popularity' * self.timed}.",
        ]

    def classes_of(self, index: int) -> list[Label]:
        return [0, 1]

    def labelled(self, task: Task) -> int:
        return self.sizes[0]

    def chunk(self, indices: Sequence[int]) -> tuple[list[Task], None]:
        return [Task(LINK, [0, 1], Examples(Items.none("edge"), torch.zeros(0, dtype=torch.long)))], None


class LinkTuner(Tuner[TunerConfig]):
    """The tuner of `--links`. It runs on the CPU, and reads only the store's edges."""

    KNOWS_TIME = True

    def fit(self, tasks: Sequence[Task]) -> list[Prompt]:
        weights, tested = learn_and_score(self.context.graph.store, self.context.seed)
        return [ValidatedPrompt(weights, tested=tested)]

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        weights = {name: tensor.cpu() for name, tensor in prompts[0].items()}
        order = items[:, 0].argsort(stable=True)
        sources, counts = np.unique(items[:, 0].numpy(), return_counts=True)
        ptr = np.concatenate([[0], counts.cumsum()])
        pattern = csr_array(
            (np.ones(len(items)), items[order, 1].numpy(), ptr), (len(sources), self.context.graph.nodes)
        )
        blocks = index_of(self.context.graph).blocks(sources)
        features = [block.features(pattern[sources.searchsorted(block.sources)]) for block in blocks]
        logits = link_logits(weights, torch.cat(features))[order.argsort()]
        return torch.stack([-logits, logits], 1).sigmoid()[None]
