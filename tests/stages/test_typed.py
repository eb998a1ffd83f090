"""Every verb on a typed graph."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from torch.testing import assert_close

import distgp
from distgp.errors import InputError
from distgp.nn.model import Model
from tests import shop
from tests.shop import ALONE

TABLES = shop.tables()


def test_tasks_without_times_on_two_kinds(typed_shop, tmp_path):
    store, model, _ = typed_shop
    customers = TABLES["customers"].assign(kind="customers", task="left")
    orders = TABLES["orders"].assign(id=lambda rows: rows.index.astype(str), kind="orders", task="by plus")
    customers["label"] = customers.id.isin(orders.customer[orders.delivery == "late"])
    orders["label"] = orders.customer.map(customers.set_index("id").plan) == "plus"
    truth = pd.concat([customers, orders])[["task", "id", "kind", "label"]]
    labels = truth.groupby(["task", "label"]).sample(20, random_state=0)
    distgp.tune(store, model=model, labels=labels, out=tmp_path / "prompts", workers=1)
    found = distgp.predict(tmp_path / "prompts", label="true").merge(truth, on=["task", "id", "kind"])
    assert len(found) == len(truth)
    assert ((found.score > 0.5) == found.label_y).groupby(found.task).mean().min() > 0.9
    suggested = distgp.suggest(store, model=model, prompts=tmp_path / "prompts", task="left", count=5)
    assert suggested.id.nunique() == 5 and suggested.id.isin(customers.id).all()
    assert not suggested.id.isin(labels.id).any()


def test_a_column_called_id_may_be_about_a_table_whose_key_has_another_name(typed_shop, tmp_path):
    products = TABLES["products"]
    labels = pd.DataFrame({"id": products.sku, "label": products.price > products.price.median()})
    distgp.tune(typed_shop[0], model=typed_shop[1], labels=labels, out=tmp_path / "prompts", workers=1)
    assert set(distgp.predict(tmp_path / "prompts").kind) == {"products"}


def test_embed_suggest_and_report(typed_shop, tmp_path):
    store, model, prompts = typed_shop
    vectors = distgp.embed(store, model=model)
    assert vectors.kind.value_counts().to_dict() == {name: len(table) for name, table in TABLES.items()}
    assert np.stack(vectors.z).std(0).min() > 0
    assert set(distgp.suggest(store, model=model, count=6).kind) <= {"customers", "products"}
    page = Path(distgp.report(prompts, out=tmp_path / "report.html")).read_text()
    assert all(words in page for words in ("churn", "orders", "Top lists"))


def test_a_plain_method_reads_it_as_one_kind(typed_shop, tmp_path):
    store = typed_shop[0]
    model = distgp.pretrain(store, out=tmp_path / "model", method="dgi", steps=2, hidden=8, structure="off", workers=1)
    truth = TABLES["customers"].rename(columns={"plan": "label"})[["id", "label"]]
    distgp.tune(store, model=model, labels=truth[:60], out=tmp_path / "prompts", workers=1)
    assert (distgp.predict(tmp_path / "prompts", items=truth[["id"]]).label == truth.label).mean() > 0.9


def test_a_store_of_other_tables_is_refused(typed_shop, tmp_path):
    tables = TABLES | {"products": TABLES["products"].drop(columns="price")}
    other = distgp.shard(schema=shop.schema(tables), out=tmp_path / "other", **ALONE)
    with pytest.raises(InputError, match="Shard it with --like"):
        distgp.predict(typed_shop[2], store=other)


def test_a_job_redoes_its_store_when_a_table_changes(tmp_path):
    for name, table in TABLES.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    job = {"shard": {"schema": shop.schema({name: f"{name}.csv" for name in TABLES})}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    for orders in (len(TABLES["orders"]), 100):
        TABLES["orders"][:orders].to_csv(tmp_path / "orders.csv", index=False)
        distgp.run(tmp_path / "job.yaml", out=tmp_path / "run", overwrite=True)
        assert {one["name"]: one["rows"] for one in distgp.info(tmp_path / "run/store")["tables"]}["orders"] == orders


@pytest.mark.cluster
def test_two_workers_on_shards_learn_what_one_does(typed_shop, tmp_path, ray_executor):
    store, model, prompts = typed_shop
    spread = {"workers": 2, "placement": "sharded"}
    other = distgp.pretrain(store, out=tmp_path / "model", until=shop.CUTOFF, **shop.QUICK, **spread)
    assert_close(Model.load(other).tensors, Model.load(model).tensors, atol=1e-4, rtol=1e-3)
    distgp.tune(store, model=model, labels=shop.labels(TABLES), out=tmp_path / "prompts", **spread)
    pd.testing.assert_frame_equal(distgp.predict(tmp_path / "prompts", **spread), distgp.predict(prompts, workers=1))


def test_the_tags_of_linked_rows_can_answer_a_task(tmp_path):
    rng = np.random.default_rng(0)
    genres = ["|".join(rng.choice(["war", "noir", "drama", "comedy", "sport"], 2, replace=False)) for _ in range(300)]
    films = pd.DataFrame({"id": range(300), "genres": genres})
    people = pd.DataFrame({"name": [f"p{row}" for row in range(300)], "favourite": rng.permutation(300)})
    tables = {"films": {"path": films, "key": "id"}}
    tables["people"] = {"path": people, "key": "name", "links": {"favourite": "films"}}
    store = distgp.shard(schema={"tables": tables}, out=tmp_path / "store", **ALONE)
    model = distgp.pretrain(store, out=tmp_path / "model", steps=2, structure="off", workers=1)
    truth = pd.DataFrame({"id": people.name, "label": ["war" in genres[film] for film in people.favourite]})
    distgp.tune(store, model=model, labels=truth[:60], out=tmp_path / "prompts", workers=1)
    found = distgp.predict(tmp_path / "prompts", items=truth[60:][["id"]], label="true")
    assert np.mean((found.score > 0.5).to_numpy() == truth.label[60:]) > 0.95
