"""The task of `tune --links`, and its tuner, which learns from a store's edges and scores any pair of nodes."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distgp.errors import InputError
from distgp.formats.manifest import Label
from distgp.io.tensors import Tensors
from distgp.ops import csr
from distgp.sampling import keys
from distgp.sampling.graph import Graph
from distgp.store.reader import Store
from distgp.tasks.evidence import Evidence
from distgp.tasks.items import Items
from distgp.tasks.links import LINK
from distgp.tasks.metrics import TaskScores, calibration_bins
from distgp.tasks.population import Population
from distgp.tasks.source import TaskSource
from distgp.tasks.task import Examples, Task
from distgp.tuning.base import Prompt, Tuner, TunerConfig, ValidatedPrompt
from distgp.tuning.links.index import LinkIndex, Links
from distgp.tuning.links.ranker import Candidates, examples, fit_ranker, link_logits
from distgp.tuning.links.recency import RECENT_POPULARITY
from distgp.tuning.methods import baseline

_indices: WeakKeyDictionary[Graph, LinkIndex] = WeakKeyDictionary()
#: The share of the edges that is hidden to learn from, and that is scored where the store holds none out.
HIDDEN_SHARE = 0.15
#: A small graph hides other edges again, until the ranker has seen so many or has had so many draws.
ENOUGH_LINKS = 8000
MAX_DRAWS = 4
#: The sources that one draw learns from, and that are scored.
SOURCES = 3000
#: The length of the lists that are scored.
TOP = 10


def learn_and_score(store: Store, seed: int) -> tuple[Tensors, TaskScores]:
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
    """The links that stay, and the hidden ones. In a directed graph, the reverse of a hidden link may stay.

    Of timed links, the latest new ones are hidden; and with each further `draw`, those of a stretch further back.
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
        if index.recency:  # no list holds a node that has not appeared yet
            hidden = csr.scaled(hidden, columns=index.recency.has_appeared.astype(np.float32))
            hidden.eliminate_zeros()
        parts += examples(index, hidden, _sources_of(hidden, rng), rng)
        if sum(int(part.is_link.sum()) for part in parts) >= ENOUGH_LINKS:
            break
    return parts


def _score(weights: Tensors, index: LinkIndex, tested: csr_array, rng: np.random.Generator) -> TaskScores:
    """Over the sources that have a tested link. The baseline is whichever of its rules does best on those."""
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
    # Chance's hits are about Poisson. One more keeps a single lucky hit from counting as proof.
    evidence = Evidence((own.sum() - by_chance) / len(sources), len(sources) ** 2 / (by_chance + 1))
    return TaskScores(scores, None, calibration_bins(np.concatenate(stated), np.concatenate(came_true)), evidence)


def index_of(graph: Graph) -> LinkIndex:
    if graph not in _indices:
        _indices[graph] = LinkIndex.of_store(graph.store)
    return _indices[graph]


def check_linkable(store: Store) -> None:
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
    """It works on the CPU, and reads the store's edges alone."""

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
