"""What a skilled user writes with SciPy for rankings and recommendations. Each gives [rows, items] scores."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array, diags_array
from sklearn.utils.extmath import randomized_svd

STEPS = 30
#: Of ridge regression from items to items (Steck, WWW 2019), and the most items that it is fitted to.
RIDGE_PENALTY = 500
RIDGE_ITEMS = 10_000
SVD_RANK = 20


def pageranks(adjacency: csr_array, seeds: csr_array) -> Iterator[np.ndarray]:
    """Personalised PageRank from each row of seeds: as a random walk at two restarts, and symmetrically normalised."""
    degree = adjacency.sum(1).clip(1)
    walk = adjacency @ diags_array(1 / degree)
    symmetric = diags_array(degree**-0.5) @ adjacency @ diags_array(degree**-0.5)
    start = seeds.T.toarray().astype(np.float32)
    for matrix, restart in ((walk, 0.15), (walk, 0.3), (symmetric, 0.1)):
        step = ((1 - restart) * matrix).astype(np.float32)
        reached = start
        for _ in range(STEPS):
            reached = step @ reached + restart * start
        yield reached.T


def overlapping_tasks(earlier: csr_array, seeds: csr_array) -> np.ndarray:
    """The items of the earlier tasks, each task counting by its cosine with the seeds."""
    cosines = (seeds @ earlier.T).toarray() / np.sqrt(earlier.sum(1))
    return cosines @ earlier


def recommenders(links: csr_array, sources: np.ndarray, one_kind: bool) -> Iterator[tuple[str, np.ndarray]]:
    """From the [sources, targets] matrix of links, for some of its rows."""
    popularity = links.sum(0)
    own = links[sources]
    yield "Popularity", np.tile(popularity, (len(sources), 1))
    if one_kind:
        yield "Similarity", (own @ diags_array(1 / popularity.clip(1)) @ links).toarray()
    else:
        unit = links @ diags_array(popularity.clip(1) ** -0.5)
        yield "Similarity", (own @ diags_array(popularity.clip(1) ** -0.5) @ links.T @ unit).toarray()
    _, _, directions = randomized_svd(links, SVD_RANK, random_state=0)
    yield "SVD", own @ directions.T @ directions
    yield "Ridge", _ridge(links, own, np.argsort(-popularity)[:RIDGE_ITEMS])


def _ridge(links: csr_array, own: csr_array, items: np.ndarray) -> np.ndarray:
    gram = (links[:, items].T @ links[:, items]).toarray().astype(np.float32)
    gram[np.diag_indices_from(gram)] += RIDGE_PENALTY
    inverse = scipy.linalg.inv(gram, overwrite_a=True, check_finite=False)
    scores = np.full(own.shape, -np.inf, np.float32)
    scores[:, items] = -(own[:, items] @ inverse) / inverse.diagonal()
    return scores


def hits(scores: np.ndarray, known: csr_array, wanted: csr_array, count: int) -> np.ndarray:
    """For each row, how many wanted items are among the best `count` that are not known."""
    scores = np.where(known.toarray(), -np.inf, scores)
    top = np.argpartition(-scores, count, axis=1)[:, :count]
    return np.take_along_axis(wanted.toarray(), top, 1).sum(1)
