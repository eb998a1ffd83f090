"""Labels tables with several labels an item, with positives alone, and with blank rows."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgp
from distgp.formats.prompts import TaskType
from distgp.tasks.label_table import LabelTable
from tests.graphs import write_store
from tests.ingest.helpers import labels, shard_files

TAGS = {"art": {0: 1, 1: 0, 2: 1}, "bio": {0: 1, 1: 1, 2: 0}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels") / "store"
    return write_store(folder, edge_index=np.array([np.arange(9), np.arange(1, 10)]))


@pytest.fixture
def read(store, tmp_path):
    def table(source, multi_label=None):
        if isinstance(source, str):
            (tmp_path / "labels.csv").write_text(source)
            source = tmp_path / "labels.csv"
        return LabelTable(source, store, None, False, None, multi_label)

    return table


def labels_of(table):
    return {task.name: dict(zip(task.items.ids.tolist(), task.labels.tolist(), strict=True)) for task in table.tasks}


SEVERAL = [
    "id,label\n0,art\n0,bio\n1,bio\n2,art\n2,art\n",
    "id,label\n0,art;bio\n1,bio\n2,art\n3,\n",
    "id,label\n0,bio | art\n1,bio\n2,art\n",
    'id,label\n0,"art, bio"\n1,bio\n2,art\n',
    "id;label\n0;art,bio\n1;bio\n2;art\n",
    "id,label\n0,\"['art', 'bio']\"\n1,['bio']\n2,['art']\n",
    "id,label\n0,['art' 'bio']\n1,['bio']\n2,['art']\n",
    pd.DataFrame({"id": [0, 1, 2, 3], "label": [["art", "bio"], ["bio"], ["art"], None]}),
]


@pytest.mark.parametrize("source", SEVERAL)
def test_every_way_to_write_several_labels_gives_the_same_tasks(read, source):
    assert labels_of(read(source, True)) == TAGS


@pytest.mark.parametrize("source", SEVERAL)
def test_without_the_flag_each_is_refused_by_naming_it(read, source):
    with pytest.raises(distgp.InputError, match="pass --multi-label"):
        read(source)


@given(st.lists(st.sets(st.integers(-3, 30), max_size=4), min_size=2, max_size=10).filter(any))
def test_lists_give_the_same_tasks_as_a_column_for_each_label(store, cells):
    cells = [*cells[:9], set()]
    table = pd.DataFrame({"id": range(len(cells)), "label": list(map(sorted, cells))})
    expected = {tag: {item: int(tag in cell) for item, cell in enumerate(cells)} for tag in set().union(*cells)}
    assert labels_of(LabelTable(table, store, None, False, None, True)) == expected


def test_class_names_may_hold_commas(read):
    assert read('id,label\n0,"Smith, Jo"\n1,"Lee, Al"\n').notes == []
    table = read('id,label\n0,"Paris, Texas"\n1,"Paris, France"\n')
    assert table.tasks[0].classes == ["Paris, France", "Paris, Texas"] and table.notes == []
    assert read("id,label\n0,a|b\n1,a\n2,b\n", False).tasks[0].classes == ["a", "a|b", "b"]
    assert set(labels_of(read('id,label\n0,"a, b;c"\n1,c\n2,d\n', True))) == {"a, b", "c", "d"}


def test_tasks_keep_their_labels_apart_and_columns_of_flags_stay(read):
    table = read("task,id,label\ntopic,0,a;b\ntopic,1,b\ntopic,2,c\nspam,0,yes\nspam,1,no\n", True)
    assert list(labels_of(table)) == ["topic/a", "topic/b", "topic/c", "spam"]
    assert labels_of(read("id,art,bio\n0,1,1\n1,0,1\n2,1,0\n", True)) == TAGS


def test_a_label_of_every_item_is_a_ranking_and_one_of_test_items_alone_is_left_out(read):
    table = read("id,label,split\n0,a;b,train\n1,a,train\n2,c,test\n", True)
    assert [(task.name, task.type is TaskType.RANKING) for task in table.tasks] == [("a", True), ("b", False)]
    assert 'such as "c"' in table.notes[0]
    with pytest.raises(distgp.InputError, match=r"line 3: .* another label or split"):
        read("id,label,split\n0,a,train\n0,b,test\n1,b,train\n", True)


def test_a_list_of_items_is_a_task_of_positives(read):
    assert labels_of(read("id\n3\n5\n")) == {"label": {3: 1, 5: 1}}
    assert labels_of(read("task,id\nx,3\n,\ny,5\nx,4\n")) == {"x": {3: 1, 4: 1}, "y": {5: 1}}


def test_blank_rows_and_tasks_are_skipped_whatever_their_ids(read):
    table = read("task,id,label\nx,0,a\n,,\nx,unknown,\ny,2,\nx,1,b\n,,\n")
    assert labels_of(table) == {"x": {0: 0, 1: 1}}
    assert labels_of(read("id,a,b\n0,1,\n1,0,\n")) == {"a": {0: 1, 1: 0}}
    assert labels_of(read(pd.DataFrame({"id": [0, 1, 2], "label": ["a", "", "b"]}))) == {"label": {0: 0, 2: 1}}


def meaning(table):
    """Each item's class or value, for the one task."""
    (task,) = table.tasks
    labels = task.labels.tolist() if task.classes is None else [task.classes[index] for index in task.labels]
    return dict(zip(task.items.ids.tolist(), labels, strict=True))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3", "n/a", "10", "NULL"], [3, None, 10, None]),
        (["3", "10.0", "3.0", "1e1"], [3, 10, 3, 10]),
        (["1.5", "NA", "2", "-0.25"], [1.5, None, 2, -0.25]),
        (["EU", "NA", "EU", ""], ["EU", "NA", "EU", None]),
        (["01", "02", "NA", "01"], ["01", "02", None, "01"]),
        (["true", "false", "-", "true"], ["true", "false", None, "true"]),
        ([Decimal("1.50"), Decimal("2.00"), None, Decimal("0.25")], [1.5, 2, None, 0.25]),
        ([1.0, 2.0, np.nan, 1.0], [1, 2, None, 1]),
    ],
)
def test_labels_mean_the_same_to_shard_and_to_tune(read, tmp_path, cells, expected):
    frame = pd.DataFrame({"id": range(4), "label": cells})
    source = frame.to_csv(index=False) if isinstance(cells[0], str) else frame
    assert labels(shard_files(tmp_path, edges="src,dst\n0,1\n2,3\n", labels=source)) == expected
    assert meaning(read(source)) == {item: label for item, label in enumerate(expected) if label is not None}


@pytest.mark.parametrize(
    "source",
    [
        "member_id,label\n4,a\n7,b\n",
        "account,label\n4,a\n7,b\n",
        ",account,paid\n0,4,a\n1,7,b\n",
        "4 a\n7 b\n",
        "id,labelled_on,paid,\n4,2021-03-04,a,\n7,2021-03-05,b,\n",
        "id,paid,train_mask\n4,a,1\n5,a,0\n7,b,1\n",
        pd.DataFrame({"paid": ["a", "b"]}, pd.Index([4, 7], name="member")),
    ],
    ids=range(7),
)
def test_the_items_and_the_one_task_are_found(read, source):
    assert meaning(read(source)) == {4: "a", 7: "b"}


def test_masks_are_a_split(read):
    table = read("id,label,train_mask,val_mask,test_mask\n0,a,True,False,False\n1,b,1,0,0\n2,a,0,1,0\n3,b,0,0,1\n")
    assert table.tasks[0].split.tolist() == [0, 0, 1, 2]
    with pytest.raises(distgp.InputError, match=r"line 2.*another mask"):
        read("id,label,train_mask,test_mask\n0,a,1,1\n")


def test_it_says_what_it_took_and_left(read):
    table = read("id,class,churn\n0,Gold,1\n1,Tin,0\n")
    assert table.summary[1].endswith('item = "id"; label = "class"; left out "churn".')
    assert table.summary[2] == 'Tasks: "class" (2 classes).'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("buyer_id,seller_id,label\n0,1,a\n", "--level edge"),
        ("id,label\n1.0,a\n", 'There is "1"'),
        ("id,label\n0,.5\n1,1.5\n2,2.5\n3,.1\n4,high\n", 'line 6, column "label": "high" is not a number'),
        ("who,what\nann,x\n", "--header"),
    ],
)
def test_what_is_unclear_is_refused(read, source, message):
    with pytest.raises(distgp.InputError, match=message):
        read(source)


def test_a_bad_label_is_blamed_on_its_own_file(read, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/1.csv").write_text("id,label\n0,.5\n9,\n1,1.5\n2,2.5\n3,.1\n")
    (tmp_path / "parts/2.csv").write_text("id,label\n4,x\n")
    with pytest.raises(distgp.InputError, match=r"2\.csv line 2"):
        read(tmp_path / "parts")
