"""Learn a link prompt from edges that are hidden from the index, and score it on others that neither has seen."""

import numpy as np
import torch
from scipy.sparse import csr_array

from distgp.io.tensors import Tensors
from distgp.ops import csr
from distgp.sampling import keys
from distgp.store.reader import Store
from distgp.tasks.evidence import Evidence
from distgp.tasks.metrics import TaskScores, calibration_bins
from distgp.tuning.links.index import LinkIndex, Links
from distgp.tuning.links.ranker import Examples, examples, fit_ranker, link_logits
from distgp.tuning.links.recency import RECENT_POPULARITY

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


def _examples(links: Links, pairs: np.ndarray, rng: np.random.Generator) -> list[Examples]:
    parts: list[Examples] = []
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
    own, *yardsticks = np.concatenate(hits, 1).astype(np.float64)
    wanted = np.diff(tested.indptr)[sources]
    scores = {}
    for prefix, counts in (("", own), ("baseline_", max(yardsticks, key=np.sum))):
        scores[f"{prefix}precision_{TOP}"] = float(counts.mean() / TOP)
        scores[f"{prefix}recall_{TOP}"] = float((counts / wanted).mean())
    free = len(index.popular) - np.diff(index.matrix.indptr)[sources]
    by_chance = float((wanted * np.minimum(TOP / np.maximum(free - 1, 1), 1)).sum())
    # Chance's hits are about Poisson. One more keeps a single lucky hit from counting as proof.
    evidence = Evidence((own.sum() - by_chance) / len(sources), len(sources) ** 2 / (by_chance + 1))
    return TaskScores(scores, None, calibration_bins(np.concatenate(stated), np.concatenate(came_true)), evidence)
