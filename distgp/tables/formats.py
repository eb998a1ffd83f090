"""Files that are no plain tables: Matrix Market, NetworkX's edge lists, and those that are only named."""

import io
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.tables.delimited import SPACE, Dialect
from distgp.tables.names import column_names
from distgp.tables.table import Table

MATRIX_MARKET = re.compile(r"%%?MatrixMarket", re.IGNORECASE)
_NETWORKX = r"^(?P<src>[^\s,;]+|[^\t,;]+)[\s,;](?P<dst>[^\t,;]+)[\s,;]\{(?P<attributes>(?:'.*)?)\}\s*$"
_SAVE = "Save it as CSV or Parquet"
_VIA_NETWORKX = "Read it with NetworkX and give distgp.shard the graph, or export its edges as CSV"
#: How a file starts, once decompressed; what it then is; and the way out.
_OTHERS = (
    (rb"PK\x03\x04|\xd0\xcf\x11\xe0", "a spreadsheet, a zip archive or a torch file", _SAVE),
    (rb"\x93NUMPY", "a NumPy array", _SAVE),
    (rb"ARROW1|\x89HDF|SQLite format|\x80[\x02-\x05]", "a Feather, HDF5, SQLite or pickle file", _SAVE),
    (rb"(?s).{257}ustar", "a tar archive", "Unpack it"),
    (rb'\s*(\[\s*)?\{\s*"', "JSON", _SAVE),
    (rb"(\xef\xbb\xbf)?\s*<(\?xml|graphml|gexf)", "XML, such as GraphML or GEXF", _VIA_NETWORKX),
    (rb"(?i)(.*\n){0,3}\s*(graph\s+\[|\*vertices\s|(di)?graph( .*)? ?\{)", "GML, Pajek or DOT", _VIA_NETWORKX),
    (rb"(.*\n){3}.* V[23]000\s", "an SDF or MOL file", "Write its SMILES to a table with RDKit"),
    (rb"\s*```", "Markdown", "Remove the lines of ```"),
    (rb"([^\0-\x08\x0e-\x1a]*[\0-\x08\x0e-\x1a]){20}", "binary data", _SAVE),
)


def refuse_other_formats(name: str, start: bytes, what: str) -> None:
    is_wide_text = b"\0" in start[:2] or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    for pattern, kind, way_out in () if is_wide_text else _OTHERS:
        if re.match(pattern, start):
            raise InputError(f"{name}: is {kind}, not a text table of {what} or a Parquet file. {way_out}.")


def graph_dialect(name: str, lines: Sequence[str]) -> Dialect | None:
    """Of a file with these first lines, if it is in one of the graph formats."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip() and line[0] not in "#%"]
    if filled and MATRIX_MARKET.match(lines[0]):
        from scipy.io import mminfo

        try:
            rows, columns, _, layout, field, _ = mminfo(io.BytesIO("".join(lines[: filled[0][0]]).encode()))
        except (ValueError, OverflowError) as error:
            raise InputError(f"{name}: its Matrix Market header cannot be read ({error}). Correct it.") from None
        if layout != "coordinate":
            raise InputError(f"{name}: is a dense Matrix Market array. Save a sparse matrix, or a table.")
        names = column_names([""] * (2 if field == "pattern" else 3))
        return Dialect(SPACE, names, filled[0][0], decimal=".", banner=lines[0].strip() + " bip" * (rows != columns))
    if filled and all(re.match(_NETWORKX, line) for _, line in filled):
        keys = re.findall(r"(?:\{|, )'(\w+)': ", "".join(lines))
        return Dialect(None, column_names(["src", "dst", *dict.fromkeys(keys)]), filled[0][0] - 1, decimal=".")
    return None


def networkx_columns(lines: Table, names: Sequence[str]) -> pa.Table:
    """From lines such as `0 1 {'weight': 0.5}`: the ends, and a column for each attribute."""
    parts = pc.extract_regex(lines.array(names[0]), _NETWORKX)
    lines.refuse(np.asarray(parts.is_null()), names[0], "{} is not two nodes and their attributes. Correct it.")
    columns = [parts.field("src"), parts.field("dst")]
    for name in names[2:]:
        pattern = rf"'{name.split()[0]}': (?:np\.\w+\()?(?P<value>'[^']*'|\[[^\]]*\]|[^,)]*)"
        columns.append(pc.utf8_trim(pc.extract_regex(parts.field("attributes"), pattern).flatten()[0], "'"))
    return pa.table(columns, names)
