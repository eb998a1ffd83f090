"""Read new rows as an earlier store's input was read, for `shard --like` and `shard --append`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.formats.manifest import Column, FeatureEncoder, Manifest, TableReading, TextModel, TimeRange
from distgp.ingest.features import describe_text_model, with_all_words
from distgp.ingest.inputs import NODE_INPUTS, InputTable, is_found
from distgp.ingest.labels import LabelTyping
from distgp.ingest.roles import Roles
from distgp.ingest.steps import StagedGraph, StepRunner, StoreOptions
from distgp.settings import InputSettings
from distgp.store.decode import DEGREE_FEATURES
from distgp.store.reader import Store
from distgp.tables import names

#: `REPEATED` lists the flags that a store remembers. Those in `OF_NODES` apply to tables that an append may lack.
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
#: The remembered flags whose columns a new export may lack.
OPTIONAL = ("label", "ignore")


@dataclass(frozen=True)
class ShardJob:
    """What one run of `shard` is asked to read, and the earlier store that the result must agree with."""

    settings: InputSettings
    options: StoreOptions
    #: The manifest of the store under `--like` or `--append`.
    like: Manifest | None = None
    appends_to: Store | None = None

    @property
    def stored(self) -> Manifest | None:
        """The manifest of the store that is appended to."""
        return self.like if self.appends_to else None

    @property
    def stored_times(self) -> TimeRange | None:
        return self.stored.time if self.stored else None

    @property
    def label_typing(self) -> LabelTyping:
        return LabelTyping(self.settings.label_type, self.stored.labels if self.stored else {})

    def text_model(self, steps: StepRunner) -> TextModel:
        """Return the model that embeds the job's text."""
        return steps.one(describe_text_model, self.settings.text_model, self.like and self.like.reading.text_model)

    def with_settings(self, **changes: Any) -> "ShardJob":
        return replace(self, settings=self.settings.model_copy(update=changes))


def with_reading(
    graph: StagedGraph, settings: InputSettings, tables: dict[str, tuple[InputTable, Roles]]
) -> StagedGraph:
    """Return the graph with the flags and the roles of its input's columns recorded in its `reading`."""
    flags = settings.model_dump(mode="json", include={*REPEATED, *OPTIONAL}, exclude_defaults=True)
    # Patterns and numbers could mean other columns in a later file.
    if types := {f"{what}:{name}": one for what, (_, roles) in tables.items() for name, one in roles.types.items()}:
        flags["types"] = types
    recorded = {
        what: TableReading(
            columns=table.head.data.column_names,
            roles=roles.columns,
            labels=roles.labels,
            decimal=table.head.decimal,
            skips_unknown=roles.skips_unknown,
        )
        for what, (table, roles) in tables.items()
    }
    reading = graph.reading.model_copy(update={"settings": flags, "tables": recorded})
    return graph.model_copy(update={"reading": reading})


def earlier_flags(settings: InputSettings, like: Manifest) -> dict[str, Any]:
    """Return the earlier store's values for the flags that the user has not given again."""
    fields = InputSettings.model_fields
    open_flags = [name for name in REPEATED if getattr(settings, name) == fields[name].default]
    return {name: like.reading.settings[name] for name in open_flags if like.reading.settings.get(name)}


def earlier_columns(settings: InputSettings, like: Manifest, tables: Sequence[InputTable]) -> dict[str, Any]:
    """Return the flags that give the columns their earlier roles, which a few new rows might not reveal."""
    flags: dict[str, Any] = {}
    for flag in OF_NODES:
        pattern = getattr(settings, flag)
        if pattern and pattern == like.reading.settings.get(flag) and not is_found(pattern, flag, tables):
            flags[flag] = None
    labels = []
    for table in reversed(tables):
        earlier = like.reading.tables.get(table.what, TableReading())
        columns = table.head.data.column_names
        labels += [f"{table.what}:{name}" for name in earlier.labels if name in columns]
        lacking = [earlier.roles[end] for end in ("src", "dst") if earlier.roles.get(end, columns[0]) not in columns]
        if lacking and table.head.has_header and set(columns) < set(earlier.columns):
            raise InputError(
                f'{table.name}: lacks the column "{lacking[0]}", which holds an end of the store\'s edges.'
            )
        for flag in ("src", "dst", "id"):
            if getattr(settings, flag) is None and earlier.roles.get(flag) in columns:
                flags[flag] = f"{table.what}:{earlier.roles[flag]}"
    for flag in OPTIONAL:
        if getattr(settings, flag) is None:
            patterns = like.reading.settings.get(flag) or (labels if flag == "label" else [])
            flags[flag] = [pattern for pattern in patterns if is_found(pattern, flag, tables)] or None
    declared = like.reading.settings.get("types", {})
    types = {name: one for name, one in declared.items() if is_found(name, "types", tables)}
    return flags | {"types": (types | (settings.types or {})) or None}


def no_edges(like: Manifest) -> pa.Table:
    """Return an edge table without rows, for an append of nodes alone."""
    columns = like.reading.tables.get("edges", TableReading()).columns or ["src", "dst"]
    return pa.schema(dict.fromkeys(columns, pa.int64())).empty_table()


def refuse_further_columns(like: Manifest, what: str, table: InputTable, known: Sequence[str]) -> None:
    """Refuse an appended table with columns that the store lacks, unless they are `known` by a role or as ignored."""
    if (earlier := like.reading.tables.get(what)) is None:
        return
    allowed = set(map(names.plain, [*earlier.columns, *known]))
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
    earlier = stored.reading.tables.get(what) if stored else None
    if not earlier:
        return own, True
    cells = {names.plain(name) for name in earlier.columns if name not in earlier.roles.values()}
    own = [name for name in own if names.plain(name) in cells or name in roles.columns.values()]
    return own, cells - set(map(names.plain, own)) <= set(names.ROW_NUMBERS)


def reuse_encoder(like: Manifest, table: InputTable, roles: Roles) -> None:
    """Set `roles.encoder` and `roles.features` to the earlier store's, as this table spells the columns.

    A store that has not recorded its input tables may still name its features. Otherwise `roles` stays as it is.
    """
    columns = table.head.data.column_names
    if like.reading.tables:
        encoder = like.reading.encoders.get(table.what, FeatureEncoder())
    elif table.what in NODE_INPUTS and like.node_features.names:
        encoder = FeatureEncoder(columns=_from_names(like.node_features.names, roles.features))
    else:
        return
    spelled = {names.plain(column): column for column in columns} | {column: column for column in columns}
    features = []
    for feature in encoder.columns if table.what != "hold_out" else ():
        if (column := spelled.get(feature.name) or spelled.get(names.plain(feature.name))) is None:
            hint = did_you_mean(feature.name, columns[:50])
            raise InputError(f'{table.name}: has no column "{feature.name}" as in the earlier store. {hint}')
        features.append(feature.model_copy(update={"name": column}))
    roles.features = [feature.name for feature in features]
    roles.encoder = FeatureEncoder(columns=features, fill=encoder.fill)
    if changed := sorted(roles.types.items() - {(feature.name, feature.type) for feature in features}):
        raise InputError(
            f'{table.name}: the earlier store has no {changed[0][1]} column "{changed[0][0]}". Take it out of --types, '
            "or shard the whole export afresh, without --like or --append."
        )


def _from_names(known: list[str], columns: list[str]) -> list[Column]:
    """Recover how `columns` were encoded from the names of a store's features, such as "age" and "city=Oslo"."""
    found = {}
    for column in columns:
        prefix = f"{column.lower()}="
        words = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
        if column.lower() in known:
            found[known.index(column.lower())] = Column(name=column, type="number")
        elif words:
            found[known.index(prefix + words[0])] = with_all_words(Column(name=column, type="category"), words)
    return [found[position] for position in sorted(found)]


def check_like(graph: StagedGraph, like: Manifest, place: str) -> None:
    """Refuse a graph that the earlier store's models could not be applied to."""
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
