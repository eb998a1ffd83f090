"""What the order of a timed store's links adds to the link index: who is active lately, and whose neighbours are.

Age counts links and not seconds, as a share of all that the index holds. So it needs no unit.
"""

import numpy as np
from scipy.sparse import csr_array

from distgp.formats.manifest import UNKNOWN_TIME
from distgp.ops import csr
from distgp.store.reader import Store

#: The ages at which a link's weight has fallen to 1/e.
SCALES = {"latest": 0.005, "recent": 0.03, "older": 0.2}
#: In the products, links weigh by this one. A hub keeps so many of its newest.
PRODUCT_SCALE = 0.1
HUB_LINKS = 200
#: Added to an age before its log is taken.
MIN_AGE = 1e-3
#: The targets of the sources that have lately shared a target with this one; and the recent links of recent partners.
PRODUCTS = ("recent_sources", "recent_common")
ACTIVITY = (*(f"{way}_{name}" for way in ("sent", "received") for name in SCALES), "newest", "oldest")
FEATURES = (
    *(f"{product}_{form}" for product in PRODUCTS for form in ("log", "relative")),
    *(f"{end}_{column}" for end in ("source", "target") for column in ACTIVITY),
)
RECENT_POPULARITY = "target_received_recent"
#: Each source keeps so many that are most like it.
ALIKE = 30


def in_time_order(store: Store) -> np.ndarray:
    """[n, 2]: every link but self-loops, with repeats. One without a direction stands once."""
    is_symmetric = store.manifest.relations[0].symmetric
    pairs = [np.zeros((0, 2), np.int32)]
    times = [np.zeros(0, np.int64)]
    for batch in store.batches("history", ["src", "dst", "edge_type", "time"]):
        src, dst, edge_type, time = (column.to_numpy() for column in batch.columns)
        kept = src < dst if is_symmetric else (edge_type == 0) & (src != dst)
        kept &= time != UNKNOWN_TIME  # a link whose time is blank has no place in the order
        pairs.append(np.stack([src, dst], 1)[kept].astype(np.int32))
        times.append(time[kept])
    every = np.concatenate(pairs)
    shuffled = np.random.default_rng(0).permutation(len(every))  # so that the links of one time are in no node's order
    return every[shuffled[np.concatenate(times)[shuffled].argsort(kind="stable")]]


class Recency:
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
        #: [nodes, ACTIVITY]
        self.activity = np.column_stack([*np.log1p(counts), *np.log(np.stack([newest, oldest]) + MIN_AGE)])
        self.activity = self.activity.astype(np.float32)

        weighted = csr_array((np.exp(-ages / PRODUCT_SCALE), tuple(pairs.T)), (nodes, nodes)).sqrt()
        sent = csr.largest(weighted, HUB_LINKS)
        received = csr.largest(weighted.T.tocsr(), HUB_LINKS)
        #: Each product's two factors.
        self.products = {"recent_sources": (csr.most_alike(_shares(sent), _shares(received), ALIKE), sent)}
        if one_node_type:
            both_ways = sent + received
            self.products["recent_common"] = (both_ways, _shares(both_ways))

    def trending(self, targets: np.ndarray) -> np.ndarray:
        """These, from the one that has received most of late."""
        return targets[np.argsort(-self.activity[targets, ACTIVITY.index("received_recent")], kind="stable")]


def _shares(matrix: csr_array) -> csr_array:
    """A busy row counts less."""
    return csr.scaled(matrix, rows=(1 + matrix.sum(1)) ** -0.5)
