"""Passes over the edges that several workers share give what one process gives."""

import re
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import distgp
from distgp.ops import lanczos
from distgp.ops.derived import NodeRows, Workspace, neighbour_means
from distgp.representation import saving
from distgp.sampling.graph import LocalGraph
from distgp.store.cache import cache_root
from distgp.store.reader import Store
from tests.cluster.helpers import die, first_time
from tests.representations import assert_equal_products, saved_arrays, treat_every_graph_as_large

NODES = 900


@pytest.fixture(autouse=True)
def every_graph_is_large(monkeypatch):
    treat_every_graph_as_large(monkeypatch)


def sharded(folder, reach=NODES, features=24, **settings):
    """A weighted graph of four classes, in which an edge spans at most `reach` ids. The last nodes are isolated."""
    random = np.random.default_rng(0)
    src = random.integers(0, NODES - 20, 9000)
    dst = (src + 4 * random.integers(0, reach // 4, len(src)) + (random.random(len(src)) < 0.2)) % (NODES - 20)
    edges = pd.DataFrame({"src": src, "dst": dst, "weight": random.uniform(0.5, 2, len(src))})
    nodes = pd.DataFrame({"id": range(NODES), "label": np.arange(NODES) % 4})
    for column in range(features):
        nodes[f"x{column}"] = random.normal(size=NODES) + (nodes.label == column % 4)
    return distgp.shard(edges=edges, nodes=nodes, out=folder / "store", parts=4, workers=1, **settings)


@pytest.mark.parametrize(
    ("of_store", "settings"),
    [
        ({"directed": True}, {"placement": "sharded"}),
        pytest.param({}, {"placement": "local"}, marks=pytest.mark.cluster),
        pytest.param({"features": 0}, {"method": "graphprompt", "encoder": "gat"}, marks=pytest.mark.cluster),
    ],
    ids=str,
)
def test_two_workers_save_the_representation_that_one_does(ray_executor, tmp_path, capsys, of_store, settings):
    store = sharded(tmp_path, **of_store)
    settings = settings | {"steps": 0, "structure": 16, "hidden": 32}
    two = distgp.pretrain(store, out=tmp_path / "two", workers=2, **settings)
    assert "2 workers shared the passes" in capsys.readouterr().err
    one = distgp.pretrain(store, out=tmp_path / "one", workers=1, **settings | {"placement": "local"})
    assert_equal_products(saved_arrays(two), saved_arrays(one))


def ids_as_rows(graph):
    return NodeRows(graph, "ids", 250, lambda _, nodes: nodes[:, None].expand(-1, 250).float())


def mean_ids(graph):
    with Workspace(graph, "test") as workspace:
        return workspace.stored(neighbour_means(graph, ids_as_rows(graph))).take(torch.arange(NODES))


def test_workers_exchange_only_the_rows_that_their_edges_read(ray_executor, tmp_path, capsys):
    graph = LocalGraph(Store.open(sharded(tmp_path, reach=20)))
    with closing(ray_executor):
        means = ray_executor.passes(mean_ids, graph)
        cut = ray_executor.passes(lambda graph: graph.by_owner(lambda part: part.own_nodes.stop)[0], graph)
    torch.testing.assert_close(means, mean_ids(graph))
    edges = graph.topology.span(0, NODES)
    boundary = edges.col[(edges.col < cut) != (edges.rows() < cut)].unique()
    megabytes = float(re.search(r"exchanged ([\d.]+) MB", capsys.readouterr().err)[1])
    assert len(boundary) < 0.6 * NODES and megabytes == pytest.approx(len(boundary) / 1000, abs=0.051)


@pytest.mark.cluster
@pytest.mark.parametrize("placement", ["local", "sharded"])
def test_the_passes_before_training_are_shared_and_made_once(ray_executor, tmp_path, monkeypatch, placement):
    save_array, written = saving.save_array, []

    def noting(graph, folder, *arguments):
        written.append((folder.name, graph.is_divided))
        return save_array(graph, folder, *arguments)

    store = sharded(tmp_path)
    settings = {"method": "graphprompt", "steps": 12, "structure": 16, "hidden": 64, "sampler": "keyed"}
    one = distgp.pretrain(store, out=tmp_path / "one", workers=1, **settings)
    monkeypatch.setattr(saving, "save_array", noting)
    two = distgp.pretrain(store, out=tmp_path / "two", workers=2, placement=placement, **settings)
    assert {("mapped_far", True), ("inputs", True), ("mixed", True)} < set(written)
    assert len(set(written)) == len(written)
    assert not list(Path(two).rglob("mixed"))
    assert_equal_products(saved_arrays(two), saved_arrays(one))


@pytest.mark.cluster
@pytest.mark.parametrize("loses_cache", [False, True])
def test_a_killed_worker_resumes_from_the_last_pass_if_its_rows_are_left(ray_executor, tmp_path, capsys, loses_cache):
    graph = LocalGraph(Store.open(sharded(tmp_path)))
    marker, passes = tmp_path / "killed", []

    def fatal(part):
        if part.own_parts.start and first_time(marker):
            if loses_cache:
                shutil.rmtree(cache_root() / part.manifest.fingerprint)
            die()

    def five_passes(graph):
        with Workspace(graph, "test") as workspace:
            rows = ids_as_rows(graph)
            for number in range(5):
                rows = workspace.stored(neighbour_means(graph, rows))
                passes.append(number)
                if number == 2 and graph.is_divided:
                    graph.by_owner(fatal)
            return rows.take(torch.arange(NODES))

    with closing(ray_executor):
        means = ray_executor.passes(five_passes, graph)
    assert "Resuming from the last checkpoint, on 2 of 2 workers" in capsys.readouterr().err
    assert not list(cache_root().glob("*/rows-*"))
    assert passes == [0, 1, 2] * loses_cache + [0, 1, 2, 3, 4]
    torch.testing.assert_close(means, five_passes(graph))


@pytest.mark.cluster
def test_the_rows_of_an_interrupted_job_are_removed_by_the_next(ray_executor, tmp_path):
    def interrupted(graph):
        Workspace(graph, "test").stored(ids_as_rows(graph))
        raise KeyboardInterrupt

    graph = LocalGraph(Store.open(sharded(tmp_path)))
    with closing(ray_executor):
        with pytest.raises(KeyboardInterrupt):
            ray_executor.passes(interrupted, graph)
        assert list(cache_root().glob("*/rows-*"))
        ray_executor.passes(mean_ids, graph)
    assert not list(cache_root().glob("*/rows-*"))


@pytest.mark.cluster
def test_pretraining_goes_on_after_a_worker_is_killed_within_a_pass(ray_executor, tmp_path, monkeypatch, capsys):
    times_matrix, marker = lanczos._times_matrix, tmp_path / "killed"

    def fatal(w, tau, graph, start, stop):
        product = times_matrix(w, tau, graph, start, stop)
        if stop == NODES and len(graph._derived) > 3 and first_time(marker):
            die()
        return product

    store = sharded(tmp_path)
    settings = {"steps": 0, "structure": 16}
    unbroken = distgp.pretrain(store, out=tmp_path / "unbroken", workers=1, **settings)
    monkeypatch.setattr(lanczos, "_times_matrix", fatal)
    model = distgp.pretrain(store, out=tmp_path / "model", workers=2, **settings)
    assert "Resuming from the last checkpoint, on 2 of 2 workers" in capsys.readouterr().err
    assert_equal_products(saved_arrays(model), saved_arrays(unbroken))
