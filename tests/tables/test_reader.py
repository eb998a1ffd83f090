import bz2
import csv
import gzip
import io
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgp import InputError
from distgp.io.location import Location
from distgp.tables import files as text_file
from distgp.tables.files import open_text
from distgp.tables.hashing import read_keys
from distgp.tables.reader import read_table
from distgp.tables.table import as_written
from distgp.tasks.label_columns import LabelColumn

CLEAN = "src,dst,weight\n007,Zoë,1.5\nZoë,12,2\n12,007,1234.25\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("1234.25", '"1234,25"'),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "aligned": CLEAN.replace(",", "  \t ").replace("\n", " \n "),
    "padded": CLEAN.replace(",", " , "),
    "quoted": '"' + CLEAN.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "comments": "# made by hand, today, for you\n% it's \"rough\n" + CLEAN.replace("2\n", "2\n# more\n"),
    "commented header": "# A graph\n# " + CLEAN,
    "title": "Friends of 2024\n\n" + CLEAN,
    "title as wide as the table": "Export,by Ann,today\n" + CLEAN,
    "padded title": "Friends,,\n,,\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "header repeated": CLEAN.replace("2\n", "2\nsrc,dst,weight\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
}


def read(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "t.csv", "edges")


@pytest.mark.parametrize("form", SAME)
def test_ordinary_files_read_like_the_clean_one(tmp_path, form):
    table = read(tmp_path, SAME[form])
    assert table.data["src"].to_pylist() == ["007", "Zoë", "12"]
    assert table.data["dst"].to_pylist() == ["Zoë", "12", "007"]
    assert table.numbers("weight").tolist() == [1.5, 2, 1234.25]


@pytest.mark.parametrize(
    ("content", "has_header", "rows"),
    [
        ("1,2\n3,4\n", False, 2),
        ("buyer,seller\n1,2\n", True, 1),
        ("ann,bob\nbob,cy\n", False, 2),
        ("u1,u2\nu3,u4\n", False, 2),
        ("u,v\nv,w\n", False, 2),
        ("From,To\nann,bob\n", True, 1),
        ("id\nann\n", True, 1),
        ("#ai,#ml\n#ml,#nlp\n", False, 2),
        ("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n1 2\n2 3\n", False, 2),
    ],
)
def test_header_is_told_from_data(tmp_path, content, has_header, rows):
    table = read(tmp_path, content)
    assert (table.has_header, len(table.data)) == (has_header, rows)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Source,TARGET,Class", ("Source", "TARGET", "Class")),
        ("id_1,id_2,target", ("id_1", "id_2", "target")),
        ("to,from,y", ("from", "to", "y")),
        ("id,age,target", (None, None, "target")),
    ],
)
def test_usual_names(tmp_path, header, expected):
    table = read(tmp_path, f"{header}\n1,2,3\n")
    assert tuple(map(table.find, ("src", "dst", "label"))) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv: is empty"),
        ("src,dst\n", "t.csv: is empty"),
        ("src,dst\n1,2\n\n3\n", "line 4: has 1 cells"),
        ("src,dst\n1,2,3\n", "line 2: has 3 cells"),
        ('src,dst\n1,2\n"3,4\n5,6\n', "line 3: a quote"),
        ('src,dst\n1,2\n3,"4', "line 3: a quote"),
        ("src,dst\n1,2\n# well, then\n", "line 3: .* could be a comment or a row"),
        (b"PK\x03\x04rest", "is a spreadsheet"),
        (b"PAR1 cut off", "not a whole Parquet file"),
        (bytes(range(1, 128)), "not a text table"),
        (gzip.compress(CLEAN.encode() * 50, mtime=0)[:-20], "cannot be read"),
    ],
)
def test_malformed_files_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("cells", "message"),
    [('"1,234"\n2,5', "line 2.*could be a decimal mark"), ("1.5\n2,abc", 'line 3, column "w": "abc" is not a number')],
)
def test_unclear_numbers_are_refused(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"id,w\n1,{cells}\n").numbers("w")


def test_an_endless_row_is_refused_in_little_memory(tmp_path):
    member = gzip.compress(b"1" * 10**7)
    tracemalloc.start()
    with pytest.raises(InputError, match="line 2: the row is longer than the limit"):
        read(tmp_path, gzip.compress(b"src,dst\n") + member * 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8


@pytest.mark.parametrize("block", [1, 30, 10**6])
def test_places_are_lines_of_the_file(tmp_path, monkeypatch, block):
    monkeypatch.setattr(text_file, "BLOCK_BYTES", block)
    table = read(tmp_path, 'Title\nid,text\n1,a\n\n2,"b\n\nc"\n# note\n3,d\n4,5" disk\n')
    assert table.data["text"].to_pylist() == ["a", "b\n\nc", "d", '5" disk']
    assert [table.place(row).rpartition("t.csv ")[2] for row in range(4)] == [f"line {n}" for n in (3, 5, 9, 10)]


CELLS = st.text(st.sampled_from(list('a1 ,;\t"\n\r#%\\é')) | st.characters(codec="utf-8"), min_size=1, max_size=6)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"), st.sampled_from([1, 10**6]))
def test_whatever_the_csv_module_quotes_comes_back(tmp_path_factory, rows, delimiter, block):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([("src", "dst"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_file, "BLOCK_BYTES", block)
        data = read(tmp_path_factory.getbasetemp(), text.getvalue()).data
    assert list(zip(*data.to_pydict().values(), strict=True)) == rows


def test_globs_and_spark_folders(tmp_path):
    for year, number in [(2020, 2), (2020, 10), (2021, 1)]:
        (tmp_path / f"spark/year={year}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [number]}), tmp_path / f"spark/year={year}/part-{number}.snappy.parquet")
    (tmp_path / "spark/_SUCCESS").touch()
    (tmp_path / "spark/.part-1.crc").write_text("junk")
    for source in ("spark", "spark/*/*.parquet"):
        table = read_table(tmp_path / source, "nodes")
        assert table.data.to_pydict() == {"id": [2, 10, 1], "year": [2020, 2020, 2021]}
        assert table.place(1).endswith("part-10.snappy.parquet row 1")

    for name, content in enumerate(["", "src,dst\na,b\n", "DST,SRC\nd,c\n", "e,f\n"]):
        (tmp_path / f"e{name}.csv").write_text(content)
    assert read_table(tmp_path / "e*.csv", "edges").data.to_pydict() == {"src": list("ace"), "dst": list("bdf")}
    (tmp_path / "e4.csv").write_text("id,label\n1,2\n")
    with pytest.raises(InputError, match=r"e4\.csv: has the columns id, label"):
        read_table(tmp_path / "e*.csv", "edges")
    with pytest.raises(InputError, match="no edges files"):
        read_table(tmp_path / "none*.csv", "edges")


def test_data_frames_keep_their_types_and_index():
    table = read_table(pd.DataFrame({"label": [1.5, np.nan]}, index=["7", "8"]), "labels")
    assert table.written("id").to_pylist() == ["7", "8"]
    np.testing.assert_array_equal(table.numbers("label"), [1.5, np.nan])
    assert table.place(1) == "the labels table row 2"
    with pytest.raises(InputError, match="This int cannot be read"):
        read_table(3, "labels")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "-2", None], [1, -2, None]),
        (["1", "007"], ["1", "007"]),
        (["1", "+2"], ["1", "+2"]),
        (["-0"], ["-0"]),
        (["0x1F"], ["0x1F"]),
        (["1.0"], ["1.0"]),
        ([str(2**63)], [str(2**63)]),
        ([1.0, float("nan")], [1, None]),
    ],
)
def test_as_written(values, expected):
    assert as_written(pa.array(values)).to_pylist() == expected


def test_a_slice_of_a_frame_keeps_its_words():
    """Its strings start in the middle of their buffer."""
    words = ["a", "bb", "\\N", "7", "cccc", "dd"]
    table = read_table(pa.table({"id": words}).slice(2), "labels")
    assert read_keys(table, "id").to_pylist() == [None, "7", "cccc", "dd"]
    assert LabelColumn(table, "id", None).cells == words[3:]


def test_a_closed_files_unread_lines_are_freed_without_a_collection(tmp_path):
    (tmp_path / "edges.csv").write_text("1,2\n3,4\n")
    with open_text(Location.of(tmp_path / "edges.csv")) as text:
        assert text.line() == "1,2\n"
    reference = weakref.ref(text)
    del text
    assert reference() is None
