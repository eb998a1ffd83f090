"""Linked tables and HeteroData, into a typed graph and out again."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch_geometric.data import HeteroData
from torch_geometric.transforms import ToUndirected

import distgp
from distgp.errors import InputError
from distgp.store.reader import Store
from tests import shop
from tests.ingest.helpers import notes, run_shard

FILES = {
    "customers": "id,joined,age\n7,2024-01-05,30\n8,2024-02-01,\\N\n",
    "orders": "no,customer,placed\na,7,2024-01-06\nb,8.0,2024-01-20\nc,\\N,2024-03-01\n",
    "notes": "order,length\na,3\nc,4\n",
}
SCHEMA = {
    "customers": {"key": "id", "time": "joined"},
    "orders": {"key": "no", "time": "placed", "links": {"customer": "customers"}},
    "notes": {"links": {"order": "orders"}},
}


def shard_schema(folder, files=(), tables=(), **settings):
    for name, content in (FILES | dict(files)).items():
        (folder / f"{name}.csv").write_text(content)
    listed = {name: {"path": f"{name}.csv", **table} for name, table in (SCHEMA | dict(tables)).items()}
    (folder / "schema.yaml").write_text(yaml.safe_dump({"tables": listed}, sort_keys=False))
    return run_shard(folder, schema=folder / "schema.yaml", **settings)


def days(seconds):
    return pd.to_datetime(seconds.numpy(), unit="s").strftime("%m-%d").tolist()


def links(data, name):
    """(source id, target id, day), sorted."""
    src, dst = data[name].edge_index.numpy()
    ends = np.asarray(data[name[0]].id)[src].tolist(), np.asarray(data[name[2]].id)[dst].tolist()
    return sorted(zip(*ends, days(data[name].time), strict=True))


@pytest.mark.parametrize("parts", [1, 3])
def test_a_worked_example(tmp_path, parts):
    store = shard_schema(tmp_path, parts=parts)
    data = distgp.to_pyg(store.location.uri)
    assert links(data, ("orders", "customer", "customers")) == [("a", 7, "01-06"), ("b", 8, "02-01")]
    assert links(data, ("notes", "order", "orders")) == [(0, "a", "01-06"), (1, "c", "03-01")]
    assert sorted(zip(data["notes"].x[:, 0].tolist(), days(data["notes"].time), strict=True)) == [
        (3, "01-06"),
        (4, "03-01"),
    ]
    info = distgp.info(store.location.uri)
    assert info["kinds"] == list(SCHEMA) and info["time_range"] == {"first": "2024-01-05", "last": "2024-03-01"}
    assert info["relations"][0] == {"name": "customer", "from": "orders", "to": "customers", "links": 2}


@pytest.mark.parametrize(
    ("files", "tables", "message"),
    [
        ({}, {"returns": {}}, 'table "returns": .*returns.csv'),
        ({}, {"notes": {"links": {"order": "order"}}}, 'line .*table "notes": column "order" links to table "order"'),
        ({}, {"customers": {"key": "idd"}}, 'table "customers": .*customers.csv has no column "idd"'),
        ({}, {"customers": {"time": "joined"}}, '"customers", which has no key'),
        ({}, {"notes": {"link": {}}}, 'table "notes".*link'),
        ({"customers": "id,joined\n7,2024-01-05\n7.0,2024-01-06\n"}, {}, '"customers".*line 3.*"id".*duplicate'),
        ({"customers": "id,joined\n7,2024-01-05\n,2024-01-06\n"}, {}, '"customers".*line 3.*"id".*key is missing'),
        ({"notes": "order,length\na,3\nz,4\n"}, {}, '"notes".*line 3.*"order".*not a key of table "orders"'),
        ({"customers": "id,joined\n7,2024-01-05\n8,never\n"}, {}, '"customers".*line 3.*"joined".*cannot be read'),
        ({"customers": "id,joined\n7,01/05/2024\n8,01/06/2024\n"}, {}, '"customers".*line 2.*"joined".*ambiguous'),
        ({"customers": "id,joined\n7,1\n8,2\n"}, {}, '"customers" has plain numbers in column "joined"'),
    ],
)
def test_bad_input_names_its_place(tmp_path, files, tables, message):
    with pytest.raises(InputError, match=message):
        shard_schema(tmp_path, files, tables)
    assert not list(tmp_path.glob("store*"))


def test_unknown_skip_drops_the_link_alone(tmp_path):
    store = shard_schema(tmp_path, {"notes": "order,length\na,3\nz,4\n"}, unknown="skip")
    assert 'Dropped 1 link to missing rows in column "order"' in notes(store)
    assert sum(store.manifest.tables[2].rows) == 2 and store.manifest.relations[1].links == 1


def test_frames_files_globs_and_workers_give_one_graph(tmp_path, typed_shop, ray_executor):
    tables = shop.tables()
    tables["customers"].to_csv(tmp_path / "customers.csv", index=False, sep=";")
    tables["products"].to_parquet(tmp_path / "products.parquet")
    for number, rows in enumerate((slice(500), slice(500, None))):
        tables["orders"][rows].to_csv(tmp_path / f"orders-{number}.csv.gz", index=False)
    files = {"customers": "customers.csv", "products": "products.parquet", "orders": "orders-*.csv.gz"}
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump(shop.schema(files), sort_keys=False))
    store = run_shard(tmp_path, schema=tmp_path / "schema.yaml", parts=2, workers=2)
    assert store.manifest.files == Store.open(typed_shop[0]).manifest.files


def test_like_keeps_the_columns_whatever_the_new_rows_look_like(tmp_path):
    first = shard_schema(tmp_path, {"notes": "order,length,mood\na,3,good\nc,4,good\nb,5,bad\n"})
    later = {"notes": "Mood,extra,order,length\n1,5,a,3\n2,6,c,4\n"}
    assert shard_schema(tmp_path, later).manifest.layout != first.manifest.layout
    like = shard_schema(tmp_path, later, {name: {} for name in SCHEMA}, like=first.location.uri)
    assert like.manifest.layout == first.manifest.layout
    with pytest.raises(InputError, match=r'table "notes".* no column "mood" as in the earlier store'):
        shard_schema(tmp_path, like=first.location.uri)


def test_a_column_of_text_is_embedded(tmp_path, monkeypatch):
    monkeypatch.setattr("distgp.text.multiplies_bfloat16", lambda _: False)  # The library computes in float32.
    library = pytest.importorskip("sentence_transformers")
    model = "sentence-transformers/all-MiniLM-L6-v2"
    files = {"notes": "order,body\na,The parcel was wet\nc,\\N\n"}
    store = shard_schema(tmp_path, files, {"notes": SCHEMA["notes"] | {"text": "body"}}, text_model=model)
    x = distgp.to_pyg(store.location.uri)["notes"].x
    expected = library.SentenceTransformer(model, device="cpu").encode("The parcel was wet", normalize_embeddings=True)
    np.testing.assert_allclose(x, [expected, 0 * expected], atol=1e-5)


def hetero_data():
    generator = torch.Generator().manual_seed(0)
    data = HeteroData()
    data["paper"].x = torch.randn(30, 3, generator=generator)
    data["paper"].y = (data["paper"].x[:, 0] > 0).long()
    data["paper"].time = torch.arange(30) + 1990
    data["author"].num_nodes = 9
    data["author", "writes", "paper"].edge_index = torch.stack([torch.arange(30) % 9, torch.arange(30)])
    data["author", "writes", "paper"].edge_attr = torch.rand(30, 2, generator=generator)
    return ToUndirected()(data)


def test_hetero_data_comes_out_as_it_went_in(tmp_path):
    data = hetero_data()
    found = distgp.to_pyg(run_shard(tmp_path, dataset=data).location.uri)
    assert found.metadata() == data.metadata() and found.validate()
    for name in ("x", "y", "time"):
        assert found["paper"][name].equal(data["paper"][name])
    for name in data.edge_types:
        assert found[name].edge_index.equal(data[name].edge_index) and found[name].edge_attr.equal(data[name].edge_attr)


def test_hetero_data_is_tuned_on_its_own_labels(tmp_path):
    store = run_shard(tmp_path, dataset=hetero_data(), parts=2).location.uri
    model = distgp.pretrain(store, out=tmp_path / "model", **shop.QUICK, **shop.ALONE)
    assert distgp.tune(store, model=model, shots=8, tasks=2, out=tmp_path / "prompts", workers=1).accuracy.mean() > 0.7
    assert set(distgp.predict(tmp_path / "prompts").kind) == {"paper"}


def test_an_edge_of_hetero_data_past_its_nodes_is_named(tmp_path):
    data = hetero_data()
    data["author"].num_nodes = 8
    with pytest.raises(InputError, match=r'edge 8 of .*writes.* ends at 8, but "author" has only 8 nodes'):
        run_shard(tmp_path, dataset=data)
