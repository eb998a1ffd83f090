import functools
import http.server
import json
import shlex
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from torch_geometric import datasets

from distgp.errors import InputError
from distgp.formats.manifest import TextModel
from distgp.tables import limits
from tests.ingest.helpers import features, labels, pairs, run_shard

#: Graphs, nodes, edges, features and classes, as published with each dataset, for the commands in docs/input.md.
COUNTS = {
    "cora": (0, 2708, 10_556, 1433, 7),
    "photo": (0, 7650, 238_162, 745, 8),
    "wisconsin": (0, 251, 515, 1703, 5),
    "mutag": (188, 3371, 7442, 7, 2),
    "dd": (1178, 334_925, 1_686_092, 89, 2),
    "bbbp": (2039, 49_068, 105_842, 157, 2),
    "qm9": (499, 2740, 4958, 157, 0),
    "facebook": (0, 22_470, 2 * 171_002 - 179, 4714, 4),
    "github": (0, 37_700, 2 * 289_003, 64, 2),
    "slashdot": (0, 82_168, 948_464, 64, 0),
    "movielens": (0, 610 + 9742, 2 * 100_836, 22, 0),
}
NAMED = {
    "planetoid:citeseer": (0, 3327, 9104, 3703, 6),
    "planetoid:PubMed": (0, 19_717, 88_648, 500, 3),
    "amazon:Computers": (0, 13_752, 491_722, 767, 10),
    "webkb:Texas": (0, 183, 325, 1703, 5),
    "tu:PROTEINS": (1113, 43_471, 162_088, 4, 2),
    "tu:PROTEINS_full": (1113, 43_471, 162_088, 32, 2),
    "tu:ENZYMES": (600, 19_580, 74_564, 21, 6),
    "tu:COX2": (467, 19_252, 40_578, 38, 2),
    "tu:BZR": (405, 14_479, 31_070, 56, 2),
    "tu:NCI1": (4110, 122_747, 265_506, 37, 2),
    "tu:IMDB-BINARY": (1000, 19_773, 193_062, 64, 2),
    "moleculenet:ESOL": (1128, 14_991, 30_856, 157, 0),
    "moleculenet:FreeSolv": (642, 5600, 10_770, 157, 0),
    "moleculenet:Lipo": (4200, 113_568, 247_798, 157, 0),
    "moleculenet:BACE": (1513, 51_577, 111_536, 157, 2),
}


def documented(name):
    """The settings of the command in docs/input.md that writes the store `name`."""
    page = (Path(__file__).parents[2] / "docs/input.md").read_text().replace("\\\n", " ")
    line = next(
        line for line in page.splitlines() if line.startswith("distgp shard") and line.endswith(f"--out {name}")
    )
    flags = (shlex.split(flag) for flag in line.split(" --")[1:-1])
    return {key.replace("-", "_"): value[0] if value else True for key, *value in flags}


def counts(store):
    made = store.manifest
    classes = next((columns[0].classes or [] for columns in made.labels.values()), [])
    return made.graphs, made.nodes, made.edges, made.node_features.width, len(classes)


@pytest.mark.parametrize("name", [*COUNTS, *NAMED])
def test_published_counts(tmp_path, monkeypatch, data_dir, name):
    if name in ("bbbp", "qm9") or name.startswith("moleculenet"):
        pytest.importorskip("rdkit")
    monkeypatch.chdir(data_dir)
    named = {"dataset": name, "root": "."} | ({"directed": True} if name.startswith("webkb") else {})
    store = run_shard(tmp_path, **(documented(name) if name in COUNTS else named))
    assert counts(store) == (COUNTS | NAMED)[name]
    shutil.rmtree(store.location.path)


def test_text_datasets(tmp_path, monkeypatch, data_dir):
    """Embedding these takes minutes, so a text's length stands in for its embedding."""
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(data_dir)
    monkeypatch.setattr(
        "distgp.ingest.features.embed_column",
        lambda texts, *_: (np.array([[len(text)] for text in texts.to_pylist()]), 0),
    )
    monkeypatch.setattr("distgp.ingest.features.choose_model", lambda *_: TextModel(name="length", source="", width=1))
    cora = run_shard(tmp_path, **documented("text-cora"))
    assert labels(cora) == [
        int(line) if line else None for line in Path("text/cora/group.txt").read_text().splitlines()
    ]
    abstracts = Path("text/cora/data.txt").read_text().splitlines()
    assert features(cora)[:, 0].tolist() == [len(line.strip()) for line in abstracts]
    assert labels(cora).count(None) == 66

    wordnet = run_shard(tmp_path, **documented("wn18rr"))
    train, valid, test = (
        {frozenset(line.split()[::2]) for line in Path(f"kg/WN18RR/raw/{name}.txt").read_text().splitlines()}
        for name in ("train", "valid", "test")
    )
    assert (wordnet.manifest.nodes, counts(wordnet)[-1]) == (40_943, 11)
    assert set(map(frozenset, pairs(wordnet, "held-out"))) == valid | test
    assert set(map(frozenset, pairs(wordnet))) == train - valid - test


def test_tu_equals_pyg_and_leaves_the_root_alone(tmp_path, data_dir):
    shutil.copytree(data_dir / "tu/MUTAG", tmp_path / "tu/MUTAG")
    before = sorted((tmp_path / "tu").rglob("*"))
    store = run_shard(tmp_path, dataset="tu:MUTAG", root=tmp_path / "tu")
    assert sorted((tmp_path / "tu").rglob("*")) == before
    graphs = datasets.TUDataset(tmp_path / "tu", "MUTAG")
    np.testing.assert_array_equal(features(store), graphs.x)
    assert labels(store, "graph") == graphs.y.tolist()
    bonds = dict(zip(pairs(store), features(store, "edges").tolist(), strict=True))
    assert [bonds[tuple(ends)] for ends in graphs[0].edge_index.T.tolist()] == graphs[0].edge_attr.tolist()

    (tmp_path / "tu/MUTAG/raw/MUTAG_A.txt").unlink()
    with pytest.raises(InputError, match=r"MUTAG_A\.txt is missing"):
        run_shard(tmp_path, dataset="tu:MUTAG", root=tmp_path)


@pytest.mark.parametrize("name", ["Reddit", "Reddit2"])
def test_reddit_files_are_read_as_pyg_reads_them(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "SLICE_ROWS", 17)
    rng, raw = np.random.default_rng(0), tmp_path / name / "raw"
    raw.mkdir(parents=True)
    upper = rng.random((30, 30)) < 0.05
    adjacency, x, y = (upper | upper.T).astype(float), rng.normal(size=(30, 4)), rng.integers(3, size=30)
    np.savez(raw / "reddit_data.npz", feature=x, label=y, node_types=np.ones(30))
    scipy.sparse.save_npz(raw / "reddit_graph.npz", scipy.sparse.coo_matrix(adjacency))
    scipy.sparse.save_npz(raw / "adj_full.npz", scipy.sparse.csr_matrix(adjacency))
    np.save(raw / "feats.npy", x)
    (raw / "class_map.json").write_text(json.dumps({node: int(y[node]) for node in reversed(range(30))}))
    (raw / "role.json").write_text('{"tr": [0], "va": [1], "te": [2]}')

    store = run_shard(tmp_path, dataset=name.lower(), root=tmp_path)
    data = getattr(datasets, name)(raw.parent)[0]
    assert sorted(pairs(store)) == sorted(map(tuple, data.edge_index.T.tolist()))
    assert labels(store) == data.y.tolist()
    np.testing.assert_array_equal(features(store), data.x)


def test_absent_files_are_downloaded(tmp_path, monkeypatch):
    pytest.importorskip("rdkit")
    (tmp_path / "SAMPL.csv").write_text("iupac,smiles,expt,calc\nmethanol,CO,-5.1,-3.5\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.MoleculeNet, "url", f"http://127.0.0.1:{server.server_port}/{{}}")
        try:
            assert labels(run_shard(tmp_path, dataset="moleculenet:freesolv", root=tmp_path / "data"), "graph") == [
                -5.1
            ]
            with pytest.raises(InputError, match=r"could not be downloaded .* Pass --root"):
                run_shard(tmp_path, dataset="moleculenet:ESOL", root=tmp_path / "data")
        finally:
            server.shutdown()
    assert (tmp_path / "data/moleculenet/freesolv/raw/SAMPL.csv").exists()


def test_an_interrupted_download_does_not_count(tmp_path, monkeypatch):
    def download(dataset):
        Path(dataset.raw_dir, "SAMPL.csv").write_text("smiles,expt\nC,1.5\n")
        if not attempts:
            attempts.append(1)
            raise KeyboardInterrupt
        with Path(dataset.raw_dir, "SAMPL.csv").open("a") as file:
            file.write("CO,2.5\n")

    pytest.importorskip("rdkit")
    attempts = []
    monkeypatch.setattr(datasets.MoleculeNet, "download", download)
    with pytest.raises(KeyboardInterrupt):
        run_shard(tmp_path, dataset="moleculenet:freesolv", root=tmp_path / "data")
    assert labels(run_shard(tmp_path, dataset="moleculenet:freesolv", root=tmp_path / "data"), "graph") == [1.5, 2.5]
    assert [file.name for file in (tmp_path / "data/moleculenet").iterdir()] == ["freesolv"]


@pytest.mark.parametrize(
    ("name", "hint"), [("Cora", "planetoid:Cora"), ("planetoid:Corra", '"cora"'), ("tu:../x", "tu:MUTAG")]
)
def test_unknown_names(tmp_path, name, hint):
    with pytest.raises(InputError, match=f"Unknown dataset.*{hint}"):
        run_shard(tmp_path, dataset=name, root=tmp_path)
