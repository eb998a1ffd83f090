import itertools
import tempfile
from collections import Counter
from pathlib import Path

import networkx as nx
import pytest
import torch
from hypothesis import given

from distgp import InputError
from distgp.experiments.gft import (
    TreeEpisodes,
    TreeSimilarity,
    _without,
    graphlet_histogram,
    similarity,
    tree_colours,
    tree_histogram,
    within_targets,
)
from distgp.tasks.metrics import TestSet
from tests.examples import as_items, examples_of
from tests.experiments.helpers import context_of
from tests.graphs import make_graph, small_graphs


@given(small_graphs())
def test_trees_and_graphlets_agree_with_networkx(drawn):
    edges, nodes = [(u, v) for u, v in drawn[0] if u != v], drawn[1]
    reference = nx.empty_graph(nodes)
    reference.add_edges_from(edges)
    with tempfile.TemporaryDirectory() as folder:
        topology = make_graph(Path(folder), edges, nodes).topology

    def tree(node, depth):
        return tuple(sorted(tree(child, depth - 1) for child in reference[node])) if depth else ()

    colours = tree_colours(topology, torch.arange(nodes), 3).tolist()
    for u, v in itertools.combinations(range(nodes), 2):
        assert (colours[u] == colours[v]) == (tree(u, 3) == tree(v, 3))
    expected = {}
    for size in (3, 4):
        parts = [
            part
            for members in itertools.combinations(reference, size)
            if nx.is_connected(part := reference.subgraph(members))
        ]
        shapes = Counter(int("".join(sorted(str(degree) for _, degree in part.degree))) for part in parts)
        expected |= {(size, shape): count / len(parts) for shape, count in shapes.items()}
    assert graphlet_histogram(topology, torch.arange(nodes)) == pytest.approx(expected)


def test_two_triangles_and_a_hexagon_have_the_same_trees_but_no_motif_in_common(tmp_path):
    triangles = make_graph(tmp_path / "a", [(0, 1), (1, 2), (2, 0), (3, 4), (4, 5), (5, 3)], 6).topology
    hexagon, roots = make_graph(tmp_path / "b", [(n, (n + 1) % 6) for n in range(6)], 6).topology, torch.arange(6)
    assert similarity(tree_histogram(triangles, roots, 2), tree_histogram(hexagon, roots, 2)) == pytest.approx(1)
    assert similarity(graphlet_histogram(triangles, roots), graphlet_histogram(hexagon, roots)) == 0


def test_an_easy_target_does_not_pass_for_a_correlation():
    table = [("easy", 0.9, 0.8), ("easy", 0.8, 0.9), ("hard", 0.2, 0.3), ("hard", 0.1, 0.4)]
    rows = [dict(zip(("target", "alike", "accuracy"), row, strict=True)) for row in table]
    assert within_targets(rows, "alike") == pytest.approx(-1)


def test_the_diagnostic_scores_every_ordered_pair(small_store, collection_store):
    pretrain = {"hidden": 8, "svd": 8, "codes": 8, "steps": 2, "batch_size": 8}
    values = {"pretrain": pretrain, "tune": {"steps": 1}, "shots": 2, "tasks": 1, "test_items": 50, "roots": 20}
    settings, stores = TreeSimilarity.parse(values, "test"), {"a": small_store, "twin": small_store}
    with pytest.raises(InputError, match="3 stores or more"):
        settings.run(context_of(stores))
    *rows, total = settings.run(context_of(stores | {"b": collection_store}))
    pairs = {(row["source"], row["target"]): row for row in rows}
    assert len(pairs) == 6 and -1 <= total["tree_correlation"] <= 1
    assert pairs["twin", "a"]["tree_similarity"] == pytest.approx(1) and pairs["b", "a"]["tree_similarity"] < 0.9
    assert pairs["twin", "b"]["accuracy"] == pairs["a", "b"]["accuracy"]


def test_episodes_beat_chance_and_take_no_more_ways_than_there_are_classes(small_store, small_model):
    settings = TreeEpisodes.parse({"tune": {"steps": 10}, "episodes": 4, "ways": 9}, "test")
    (row,) = settings.run(context_of({"a": small_store}, pretrain=small_model))
    assert row["ways"] == 5 and min(row["accuracy"], row["floor_accuracy"]) > 0.3
    with pytest.raises(InputError, match="pretrain"):
        settings.run(context_of({"a": small_store}))


def test_episodes_are_not_scored_on_the_fine_tuning_items():
    test_set = TestSet(as_items(torch.tensor([[0, 1], [1, 0], [2, 3]])), torch.tensor([[0, 1, 2]]))
    left = _without(test_set, examples_of(torch.tensor([[1, 0], [7, 8]]), torch.tensor([1, 1])))
    assert left.items.ids.tolist() == [[0, 1], [2, 3]] and left.truth.tolist() == [[0, 2]]
