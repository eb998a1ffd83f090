"""The features that a timed store adds to the link index: which nodes and which of their neighbours were active lately.

A link's age is the share of the indexed links that came after it, so it needs no unit of time.
"""

import numpy as np
from scipy.sparse import csr_array

from distgp.formats.manifest import UNKNOWN_TIME
from distgp.ops import csr
from distgp.store.reader import Store

#: The ages at which a link's weight has fallen to 1/e.
SCALES = {"latest": 0.005, "recent": 0.03, "older": 0.2}
#: The scale by which links decay in the products, and the number of its newest links that a hub keeps there.
PRODUCT_SCALE = 0.1
HUB_LINKS = 200
#: The value that is added to an age before taking its log.
MIN_AGE = 1e-3
#: The first product gives the targets of sources that recently shared a target with this one. The second gives the
#: recent links of its recent neighbours.
PRODUCTS = ("recent_sources", "recent_common")
ACTIVITY = (*(f"{way}_{name}" for way in ("sent", "received") for name in SCALES), "newest", "oldest")
FEATURES = (
    *(f"{product}_{form}" for product in PRODUCTS for form in ("log", "relative")),
    *(f"{end}_{column}" for end in ("source", "target") for column in ACTIVITY),
)
RECENT_POPULARITY = "target_received_recent"
#: The number of most similar sources that each source keeps.
ALIKE = 30


def in_time_order(store: Store) -> np.ndarray:
    """Return the [n, 2] links sorted by time, with repeats but without self-loops. An undirected link occurs once."""
    is_symmetric = store.manifest.relations[0].symmetric
    pairs = [np.zeros((0, 2), np.int32)]
    times = [np.zeros(0, np.int64)]
    for batch in store.batches("history", ["src", "dst", "edge_type", "time"]):
        src, dst, edge_type, time = (column.to_numpy() for column in batch.columns)
        kept = src < dst if is_symmetric else (edge_type == 0) & (src != dst)
        kept &= time != UNKNOWN_TIME  # A link whose time is blank cannot be ordered.
        pairs.append(np.stack([src, dst], 1)[kept].astype(np.int32))
        times.append(time[kept])
    every = np.concatenate(pairs)
    shuffled = np.random.default_rng(0).permutation(len(every))  # Links with equal times get a random order.
    return every[shuffled[np.concatenate(times)[shuffled].argsort(kind="stable")]]


class Recency:
    """The recent activity of each node, and the products over recent links."""

    def __init__(self, pairs: np.ndarray, nodes: int, symmetric: bool, one_node_type: bool) -> None:
        ages = np.linspace(1, 0, len(pairs), dtype=np.float32)
        if symmetric:
            pairs = np.concatenate([pairs, pairs[:, ::-1]])
            ages = np.tile(ages, 2)
        counts = [np.bincount(end, np.exp(-ages / scale), nodes) for end in pairs.T for scale in SCALES.values()]
        newest = np.ones(nodes, np.float32)
        oldest = np.zeros(nodes, np.float32)
        for end in pairs.T:
            np.minimum.at(newest, end, ages)
            np.maximum.at(oldest, end, ages)
        self.has_appeared = np.bincount(pairs.ravel(), minlength=nodes) > 0
        #: The [nodes, columns] features that `ACTIVITY` names.
        self.activity = np.column_stack([*np.log1p(counts), *np.log(np.stack([newest, oldest]) + MIN_AGE)])
        self.activity = self.activity.astype(np.float32)

        weighted = csr_array((np.exp(-ages / PRODUCT_SCALE), tuple(pairs.T)), (nodes, nodes)).sqrt()
        sent = csr.largest(weighted, HUB_LINKS)
        received = csr.largest(weighted.T.tocsr(), HUB_LINKS)
        #: The two factors of each product.
        self.products = {"recent_sources": (csr.most_alike(_shares(sent), _shares(received), ALIKE), sent)}
        if one_node_type:
            both_ways = sent + received
            self.products["recent_common"] = (both_ways, _shares(both_ways))

    def trending(self, targets: np.ndarray) -> np.ndarray:
        """Sort targets by the links that they have recently received, most first."""
        return targets[np.argsort(-self.activity[targets, ACTIVITY.index("received_recent")], kind="stable")]


def _shares(matrix: csr_array) -> csr_array:
    """Scale each row by the inverse root of its sum, so that very active nodes count less."""
    return csr.scaled(matrix, rows=(1 + matrix.sum(1)) ** -0.5)
