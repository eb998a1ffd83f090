"""`shard --like`: read a new export as an earlier store's input was read."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.ingest.columns.features import Feature, FeatureEncoder
from distgp.ingest.columns.flags import is_found
from distgp.ingest.columns.roles import Roles
from distgp.ingest.inputs import NODE_INPUTS, InputTable
from distgp.ingest.staged import DEGREE_FEATURES, Dtype, StagedGraph
from distgp.settings import InputSettings
from distgp.store.manifest import Manifest
from distgp.tables import names

#: The settings that say what the columns mean.
REPEATED = (
    "directed",
    "kinds",
    "src",
    "dst",
    "id",
    "graph",
    "weight",
    "text",
    "smiles",
    "time",
    "missing",
    "text_model",
)
#: Those whose columns a new export may lack.
OPTIONAL = ("label", "ignore")


def record_reading(settings: InputSettings, encoders: dict[str, FeatureEncoder]) -> dict[str, Any]:
    """`Manifest.reading`, from each table's encoder."""
    saved = {}
    for what, encoder in encoders.items():
        fill = encoder.fill.tolist() if isinstance(encoder.fill, np.ndarray) else encoder.fill
        saved[what] = {"features": list(map(asdict, encoder.features)), "fill": fill}
    flags = settings.model_dump(mode="json", include={*REPEATED, *OPTIONAL}, exclude_defaults=True)
    return {"settings": flags, "encoders": saved}


def with_earlier_flags(settings: InputSettings, like: Manifest) -> InputSettings:
    """Those that the user has not given again."""
    earlier = like.reading["settings"] if like.reading else {"directed": like.directed or None, "kinds": like.kinds}
    fields = InputSettings.model_fields
    open_flags = [name for name in REPEATED if getattr(settings, name) == fields[name].default]
    return settings.model_copy(update={name: earlier[name] for name in open_flags if earlier.get(name)})


def with_earlier_labels(settings: InputSettings, like: Manifest, tables: Sequence[InputTable]) -> InputSettings:
    earlier = like.reading["settings"] if like.reading else {}
    update = {}
    for flag in OPTIONAL:
        if getattr(settings, flag) is None:
            update[flag] = [pattern for pattern in earlier.get(flag, ()) if is_found(pattern, flag, tables)] or None
    return settings.model_copy(update=update)


def earlier_encoder(like: Manifest, table: InputTable, roles: Roles, dtype: Dtype) -> FeatureEncoder | None:
    """With this table's spelling of its columns, which become the features of `roles`. None if it is not known."""
    what = "edges" if table.what == "hold_out" else table.what
    columns = table.head.data.column_names
    if like.reading:
        saved = like.reading["encoders"].get(what, {"features": [], "fill": None})
        features = [Feature(**one | {"categories": tuple(one["categories"])}) for one in saved["features"]]
        fill = np.array(saved["fill"]) if isinstance(saved["fill"], list) else saved["fill"]
    elif what in NODE_INPUTS and like.node_features.names:
        features = _from_names(like.node_features.names, roles.features)
        fill = None
    else:
        return None
    spelled = {names.plain(column): column for column in columns} | {column: column for column in columns}
    for index, feature in enumerate(features if table.what != "hold_out" else ()):
        if (column := spelled.get(feature.column) or spelled.get(names.plain(feature.column))) is None:
            hint = did_you_mean(feature.column, columns[:50])
            raise InputError(f'{table.name}: has no column "{feature.column}" as in the store of --like. {hint}')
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
        raise InputError(f"{place}: was made from {how}, so --like needs that too.")
    pairs = {"nodes": (graph.node_features or DEGREE_FEATURES, like.node_features)}
    for what, (own, earlier) in (pairs | {"edges": (graph.edge_features, like.edge_features)}).items():
        if not (own.matches(earlier) if own and earlier else own == earlier):
            raise InputError(
                f"{graph.source}: its {what} have {own or 'no features'}, but those of {place} have "
                f"{earlier or 'none'}. Give the same tables, and the same --text-model."
            )
