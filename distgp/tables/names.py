"""Recognise what a column is for by its name."""

import re
from collections.abc import Iterable, Sequence

#: For each role, its names in order of preference, as `plain` spells them.
USUAL = {
    role: names.split()
    for role, names in {
        "id": "id nodeid node vertexid vertex nid entityid entity",
        "src": "src source from id1 node1 srcid sourceid fromid fromnodeid sourcenode fromnode srcnode sourcenodeid "
        "nodeid1 node1id nodea vertex1 head subject sender startid origin u",
        "dst": "dst target to id2 node2 dstid targetid toid tonodeid targetnode tonode dstnode targetnodeid "
        "nodeid2 node2id nodeb vertex2 tail object receiver recipient endid destination dest tgt v",
        "graph": "graph graphid gid graphindex graphidx",
        "label": "label labels class classlabel y target relation rel predicate rating",
        "task": "task taskid taskname",
        "prevalence": "prevalence baserate",
        "split": "split set subset fold",
        "kind": "kind nodekind",
        "weight": "weight weights edgeweight w",
        "text": "text",
        "description": "description",
        "smiles": "smiles canonicalsmiles",
        "x": "x features feature feat embedding",
    }.items()
}
_DATES = ("timestamp", "date", "at")
_COUNTERS = ("index", "indexlevel0", "row", "rowid", "rownumber", "key", "num", "no", "nr")
#: The names, as `plain` spells them, of the column in which pandas or R numbers the rows.
ROW_NUMBERS = ("column1", "unnamed0", "indexlevel0")
#: The names that suggest a header. Single letters are left out, because they may be ids.
_KNOWN = {name for names in USUAL.values() for name in names if len(name) > 1}
_NEO4J = re.compile(r"^[^:]*:((?:start_|end_)?id)(?:\(.*\))?$|:(?:int|long|float|double|boolean|string)(?:\[\])?$")
#: Messages show this many columns.
MAX_LISTED = 6


def plain(name: str) -> str:
    """Return a name without case, spaces and punctuation, and without the type or id space that Neo4j adds."""
    return re.sub(r"[\W_]+", "", _NEO4J.sub(r"\1", name.casefold()))


def column_names(header: Sequence[str]) -> tuple[str, ...]:
    """Return distinct names for a header's cells. A blank or repeated name gets its column's number."""
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell.strip().lstrip("\ufeff")
        names[f"{name} (column {number})" if name in names else name or f"column {number}"] = None
    return tuple(names)


def find(role: str, columns: Iterable[str]) -> str | None:
    """Return the column that plays `role`. "target" is an edge's end if there is also a source, and else a label."""
    spelled = {plain(column): column for column in reversed(list(columns))}
    if "target" in spelled and role in ("dst", "label"):
        has_source = any(name in spelled for name in USUAL["src"])
        is_end = has_source and not any(name in spelled for name in USUAL["dst"] if name != "target")
        if is_end != (role == "dst"):
            del spelled["target"]
    return next((spelled[name] for name in USUAL[role] if name in spelled), None)


def find_end(role: str, columns: Sequence[str]) -> str | None:
    """Return the column of an edge's "src" or "dst". One word of its name is enough, as in from_account."""
    marks = set(USUAL[role][:3])
    return find(role, columns) or next((name for name in columns if marks & set(words(name))), None)


def count_known(cells: Iterable[str], also: Iterable[str] = ()) -> int:
    """Return how many distinct cells are usual column names, or among the names in `also`."""
    known = _KNOWN | set(map(plain, also))
    return len(known & {plain(cell) for cell in cells if len(cell) < 100} - {""})


def words(name: str) -> list[str]:
    """Split a name in snake_case, in camelCase or with spaces into lower-case words."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) or [""]


def is_unnamed(name: str) -> bool:
    """Return whether `column_names` made this name up for a column that had none."""
    return bool(re.fullmatch(r"column \d+", name))


def is_label_name(name: str) -> bool:
    """Return whether a name marks a label, as label_2, task_churn and ml_target do."""
    found = words(name)
    return bool(re.fullmatch(r"(label|task)\d*", found[0])) or found[-1] in ("label", "target")


def is_id_of(kind: str, name: str) -> bool:
    """Return whether a name is that of a node type's ids, as movieId is for the type movie."""
    return plain(name).removesuffix("id") == plain(kind)


def is_vector_name(name: str) -> bool:
    return plain(name) in USUAL["x"][1:]


def numbers_rows(name: str) -> bool:
    """Return whether a column of this name counts or dates a table's rows."""
    counts = plain(name) in ("id", "edgeid", "column1", "unnamed0", *_COUNTERS)
    return counts or words(name)[-1] in ("time", "year", *_DATES)


def why_no_feature(name: str) -> str | None:
    """Return the reason if a column's name shows it to be an id, a date or a split, and otherwise None."""
    found = words(name)
    is_counter = plain(name) in ("userid", *_COUNTERS)
    if is_counter or found[-1] in ("id", "idx", "uuid", "guid") or found[0] in ("id", "unnamed"):
        return "looks like an id"
    if found[-1] in _DATES:
        return "looks like a date"
    if plain(name) in ("split", "fold", "train", "test", "val", "valid", "istrain", "istest") or found[-1] == "mask":
        return "looks like a split"
    return None


def abridged(items: Sequence[str], limit: int) -> str:
    """Join the first `limit` items with commas, and say how many more there are."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def listing(columns: Sequence[str], whole: bool = False) -> str:
    """Return some columns' names in quotes, for a message. A list that the user must check is given `whole`."""
    return abridged([f'"{name[:40]}"' for name in columns], len(columns) if whole else MAX_LISTED) or "nothing else"
