"""The shortcuts of partitioning and routing, against the plain way."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from distgp.ingest.layout import find_buckets
from distgp.ingest.partition import PASSES, SAMPLE, SLACK, _sample_neighbours, stream_partition


def greedy(neighbours, parts):
    """Every part is scored for every node."""
    load = np.array([len(others) for others in neighbours])
    part = np.full(len(load), -1)
    for _ in range(PASSES):
        nodes, edges = np.zeros(parts), np.zeros(parts)
        for node in np.argsort(-load, kind="stable"):
            votes = np.bincount([part[n] for n in neighbours[node] if n != node and part[n] >= 0], minlength=parts)
            by_nodes = (nodes + 1) / np.ceil(SLACK * len(load) / parts)
            by_edges = (edges + load[node]) / (SLACK * load.sum() / parts)
            score = np.where(by_edges <= 1, (votes + 0.01) * (1.001 - (by_nodes + by_edges) / 2), -by_edges)
            part[node] = best = np.where(by_nodes <= 1, score, -np.inf).argmax()
            nodes[best] += 1
            edges[best] += load[node]
    return part


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 12))
def test_the_streaming_partitioner_chooses_as_if_it_scored_every_part(seed, parts):
    src, dst = np.random.default_rng(seed).integers(40, size=(2, 90), dtype=np.int32)
    neighbours = [[*src[dst == node], *dst[src == node]] for node in range(40)]
    assert max(map(len, neighbours)) <= SAMPLE
    np.testing.assert_array_equal(stream_partition([(src, dst)], 40, parts, False), greedy(neighbours, parts))


def test_a_hub_remembers_early_and_late_neighbours_alike():
    hubs, degree = 500, 10 * SAMPLE
    seen, sample = np.zeros(hubs, np.int64), np.zeros((hubs, SAMPLE), np.int32)
    _sample_neighbours(
        np.tile(np.arange(hubs, dtype=np.int32), degree), np.arange(degree, dtype=np.int32).repeat(hubs), seen, sample
    )
    assert (seen == degree).all()
    assert all(len(set(row)) == SAMPLE for row in sample)
    np.testing.assert_allclose(np.bincount(sample.ravel() // SAMPLE) / sample.size, 0.1, atol=0.015)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 63), st.sampled_from([1, 2, 255, 256, 3000]), st.integers(0, 500))
def test_each_key_finds_its_bucket(seed, bits, buckets, count):
    rng = np.random.default_rng(seed)
    starts = np.union1d([0], rng.integers(2**bits - 1, size=buckets - 1))
    keys = np.r_[rng.integers(2**bits - 1, size=count), starts[:count], starts[1:count] - 1]
    expected = (keys[:, None] >= starts).sum(1) - 1
    np.testing.assert_array_equal(find_buckets(starts.tolist(), keys), expected)
