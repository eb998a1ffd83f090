"""`shard --like` and `--append`: read new rows as an earlier store's input was read.

`Manifest.reading` has the `settings` that were given; for each table, its `encoders` and in `tables` its columns with
their roles; and what `TableConverter.reading` adds. Stores of format version 1, and those of arrays, have none.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import Manifest
from distgp.ingest.features import Feature, FeatureEncoder
from distgp.ingest.inputs import NODE_INPUTS, InputTable, is_found
from distgp.ingest.roles import Roles
from distgp.ingest.steps import Dtype, StagedGraph
from distgp.settings import InputSettings
from distgp.store.decode import DEGREE_FEATURES
from distgp.tables import names

#: The settings that say what the columns mean; and of those, the ones for tables that an append may lack.
OF_NODES = ("id", "graph", "text", "smiles")
REPEATED = (
    "directed",
    "kinds",
    "src",
    "dst",
    "weight",
    "time",
    "time_range",
    "missing",
    "unknown",
    "text_model",
    *OF_NODES,
)
#: Those whose columns a new export may lack.
OPTIONAL = ("label", "ignore")


def saved(like: Manifest, *path: str) -> Any:
    """What its `reading` has there, or None."""
    found: Any = like.reading
    for key in path:
        found = (found or {}).get(key)
    return found


def record_encoders(encoders: dict[str, FeatureEncoder]) -> dict[str, Any]:
    recorded = {}
    for what, encoder in encoders.items():
        fill = encoder.fill.tolist() if isinstance(encoder.fill, np.ndarray) else encoder.fill
        recorded[what] = {"features": list(map(asdict, encoder.features)), "fill": fill}
    return recorded


def with_reading(
    graph: StagedGraph, settings: InputSettings, tables: dict[str, tuple[InputTable, Roles]]
) -> StagedGraph:
    flags = settings.model_dump(mode="json", include={*REPEATED, *OPTIONAL}, exclude_defaults=True)
    described = {
        what: {"columns": table.head.data.column_names, "roles": roles.columns, "labels": roles.labels}
        for what, (table, roles) in tables.items()
    }
    return graph.model_copy(update={"reading": (graph.reading or {}) | {"settings": flags, "tables": described}})


def with_earlier_flags(settings: InputSettings, like: Manifest) -> InputSettings:
    """Those that the user has not given again."""
    spaces = filter(None, (like.node_features, like.edge_features))
    earlier = saved(like, "settings") or {
        "directed": like.directed,
        "kinds": like.kinds and list(like.kinds),
        "text_model": next(filter(None, (space.text_model for space in spaces)), None),
    }
    fields = InputSettings.model_fields
    open_flags = [name for name in REPEATED if getattr(settings, name) == fields[name].default]
    return settings.model_copy(update={name: earlier[name] for name in open_flags if earlier.get(name)})


def with_earlier_columns(settings: InputSettings, like: Manifest, tables: Sequence[InputTable]) -> InputSettings:
    """The columns keep their roles, which a few new rows might not show."""
    update: dict[str, Any] = {}
    for flag in OF_NODES:
        pattern = getattr(settings, flag)
        if pattern and pattern == saved(like, "settings", flag) and not is_found(pattern, flag, tables):
            update[flag] = None
    labels = []
    for table in reversed(tables):
        earlier = saved(like, "tables", table.what) or {"roles": {}, "labels": []}
        columns = table.head.data.column_names
        labels += [f"{table.what}:{name}" for name in earlier["labels"] if name in columns]
        for flag in ("src", "dst", "id"):
            if getattr(settings, flag) is None and earlier["roles"].get(flag) in columns:
                update[flag] = f"{table.what}:{earlier['roles'][flag]}"
    for flag in OPTIONAL:
        if getattr(settings, flag) is None:
            patterns = saved(like, "settings", flag) or (labels if flag == "label" else [])
            update[flag] = [pattern for pattern in patterns if is_found(pattern, flag, tables)] or None
    return settings.model_copy(update=update)


def no_edges(like: Manifest) -> pa.Table:
    """An edge table without rows, for an append of nodes alone."""
    columns = saved(like, "tables", "edges", "columns") or ["src", "dst"]
    return pa.schema(dict.fromkeys(columns, pa.int64())).empty_table()


def refuse_further_columns(like: Manifest, what: str, table: InputTable, known: Sequence[str]) -> None:
    """An append would lose them. `known` are those that have a role, or are to be ignored."""
    if (earlier := saved(like, "tables", what, "columns")) is None:
        return
    allowed = set(map(names.plain, [*earlier, *known]))
    data = table.head.data
    for name in data.column_names:
        is_stray = table.head.is_index(name) or (names.is_unnamed(name) and data[name].null_count == len(data))
        if names.plain(name) not in allowed and not is_stray:
            raise InputError(
                f'{table.name}: has the column "{name}", which the store lacks. Have it ignored, or shard the whole '
                "export again."
            )


def identity_columns(stored: Manifest | None, what: str, table: InputTable, roles: Roles) -> tuple[list[str], bool]:
    """Return the columns that make up the identity of a table's rows, and whether it has all of the `stored` table's.

    A column that numbers the rows is left out, and so is one that the store's first export lacked.
    """
    head = table.head
    own = [name for name in head.data.column_names if not head.is_index(name) or name in roles.columns.values()]
    earlier = saved(stored, "tables", what) if stored else None
    if not earlier:
        return own, True
    cells = {names.plain(name) for name in earlier["columns"] if name not in earlier["roles"].values()}
    own = [name for name in own if names.plain(name) in cells or name in roles.columns.values()]
    return own, cells - set(map(names.plain, own)) <= set(names.ROW_NUMBERS)


def earlier_encoder(like: Manifest, table: InputTable, roles: Roles, dtype: Dtype) -> FeatureEncoder | None:
    """With this table's spelling of its columns, which become the features of `roles`. None if it is not known."""
    what = "edges" if table.what == "hold_out" else table.what
    columns = table.head.data.column_names
    if like.reading:
        encoder = saved(like, "encoders", what) or {"features": [], "fill": None}
        features = [Feature(**one | {"categories": tuple(one["categories"])}) for one in encoder["features"]]
        fill = np.array(encoder["fill"]) if isinstance(encoder["fill"], list) else encoder["fill"]
    elif what in NODE_INPUTS and like.node_features.names:
        features = _from_names(like.node_features.names, roles.features)
        fill = None
    else:
        return None
    spelled = {names.plain(column): column for column in columns} | {column: column for column in columns}
    for index, feature in enumerate(features if table.what != "hold_out" else ()):
        if (column := spelled.get(feature.column) or spelled.get(names.plain(feature.column))) is None:
            hint = did_you_mean(feature.column, columns[:50])
            raise InputError(f'{table.name}: has no column "{feature.column}" as in the earlier store. {hint}')
        features[index] = replace(feature, column=column)
    roles.features = [feature.column for feature in features if feature.column in columns]
    return FeatureEncoder(features, dtype, fill)


def _from_names(known: list[str], columns: list[str]) -> list[Feature]:
    """A store of format version 1 has only its features' names, such as "age" and "city=Oslo"."""
    found = {}
    for column in columns:
        prefix = f"{column.lower()}="
        words = tuple(name.removeprefix(prefix) for name in known if name.startswith(prefix))
        if column.lower() in known:
            found[known.index(column.lower())] = Feature(column, "number")
        elif words:
            found[known.index(prefix + words[0])] = Feature(column, "category", len(words), words)
    return [found[position] for position in sorted(found)]


def check_like(graph: StagedGraph, like: Manifest, place: str) -> None:
    """Refuse a result to which the earlier store's models would not apply."""
    if bool(graph.tables) != bool(like.tables):
        how = "--schema or HeteroData" if like.tables else "a plain graph"
        raise InputError(f"{place}: was made from {how}, and needs that again.")
    pairs = {"nodes": (graph.node_features or DEGREE_FEATURES, like.node_features)}
    for what, (own, earlier) in (pairs | {"edges": (graph.edge_features, like.edge_features)}).items():
        if not (own.matches(earlier) if own and earlier else own == earlier):
            raise InputError(
                f"{graph.source}: its {what} have {own or 'no features'}, but those of {place} have "
                f"{earlier or 'none'}. Give the same tables, and the same --text-model."
            )
