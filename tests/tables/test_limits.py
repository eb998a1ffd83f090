"""Input past a limit is refused by the limit's name. jobs/benchmarks/reading.py shows how soon."""

import pytest

import distgp
from distgp.ingest import inputs
from distgp.tables import reader
from distgp.tasks import label_table
from tests.ingest.helpers import shard_files

EDGES = "src,dst\n0,1\n1,2\n"


@pytest.mark.parametrize(("flag", "what"), [("label", "classes"), ("feature_columns", "categories")])
def test_too_many_classes_are_refused_before_the_rest_is_read(tmp_path, flag, what):
    rows = "".join(f"{n},class {n:030}\n" for n in range(300_000))
    with pytest.raises(distgp.InputError, match=f"more {what} than the limit of 50,000"):
        shard_files(tmp_path, edges=EDGES, nodes=f"id,c\n{rows}a broken last row\n", **{flag: "c"})


def test_a_json_map_is_measured_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_JSON_BYTES", 20)
    (tmp_path / "x.json").write_text('{"0": [1], "1": [2], broken')
    with pytest.raises(distgp.InputError, match="larger than the limit"):
        shard_files(tmp_path, edges=EDGES, features=tmp_path / "x.json")


@pytest.mark.parametrize(
    ("module", "limit"), [(reader, "MAX_WHOLE_BYTES"), (label_table, "MAX_TASKS"), (label_table, "MAX_TASK_CLASSES")]
)
def test_the_limits_of_a_labels_table(tmp_path, monkeypatch, module, limit):
    store = shard_files(tmp_path, edges=EDGES).location.uri
    (tmp_path / "labels.csv").write_text("task,id,label\na,0,x\na,1,y\nb,0,x\n")
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(distgp.InputError, match=r"labels\.csv.* limit"):
        distgp.tune(store, method="floor", labels=tmp_path / "labels.csv", out=tmp_path / "prompts", workers=1)
