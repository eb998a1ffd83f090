"""Labels tables with several labels an item, with positives alone, and with blank rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distgp
from distgp.store.reader import Store
from distgp.tasks.labels.table import LabelTable
from tests.graphs import write_store

TAGS = {"art": {0: 1, 1: 0, 2: 1}, "bio": {0: 1, 1: 1, 2: 0}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels") / "store"
    write_store(folder, edge_index=np.array([np.arange(9), np.arange(1, 10)]))
    return Store.open(folder)


@pytest.fixture
def read(store, tmp_path):
    def table(source, multi_label=None):
        if isinstance(source, str):
            (tmp_path / "labels.csv").write_text(source)
            source = tmp_path / "labels.csv"
        return LabelTable(source, store, None, False, None, multi_label)

    return table


def labels_of(table):
    return {task.name: dict(zip(task.items.tolist(), task.labels.tolist(), strict=True)) for task in table.tasks}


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
    assert table.tasks[0].classes == ["Paris, France", "Paris, Texas"] and "--multi-label" in table.notes[0]
    assert read("id,label\n0,a|b\n1,a\n2,b\n", False).tasks[0].classes == ["a", "a|b", "b"]
    assert set(labels_of(read('id,label\n0,"a, b;c"\n1,c\n2,d\n', True))) == {"a, b", "c", "d"}


def test_tasks_keep_their_labels_apart_and_columns_of_flags_stay(read):
    table = read("task,id,label\ntopic,0,a;b\ntopic,1,b\ntopic,2,c\nspam,0,yes\nspam,1,no\n", True)
    assert list(labels_of(table)) == ["topic/a", "topic/b", "topic/c", "spam"]
    assert labels_of(read("id,art,bio\n0,1,1\n1,0,1\n2,1,0\n", True)) == TAGS


def test_a_label_of_every_item_is_a_ranking_and_one_of_test_items_alone_is_left_out(read):
    table = read("id,label,split\n0,a;b,train\n1,a,train\n2,c,test\n", True)
    assert [(task.name, task.is_ranking) for task in table.tasks] == [("a", True), ("b", False)]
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
