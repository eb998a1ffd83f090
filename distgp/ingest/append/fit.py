"""Compare appended rows with a store: whether they fit its columns and labels, and whether they repeat its rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from distgp.errors import InputError
from distgp.formats.manifest import FeatureSpace, LabelColumn, Labels, Level, Manifest, OverlapChoice
from distgp.ingest.like import check_like
from distgp.ingest.steps import StagedGraph
from distgp.store.reader import NodeTypeIndex, Store
from distgp.tables import names
from distgp.tables.hashing import INTEGER, mix_hashes
from distgp.tables.table import as_array, matches

#: A text's embedding varies by up to this much between batches, machines and precisions.
TEXT_TOLERANCE = 8e-3
#: Without `--overlap`, this many rows may equal stored ones in all that is kept, and still pass as new events.
MAX_CHANCE_MATCHES = 10


def check_fits(graph: StagedGraph, store: Store) -> None:
    """Refuse input whose features, times or other properties differ from the store's."""
    manifest = store.manifest
    if not graph.edges:  # A table without rows says nothing about its columns.
        graph = graph.model_copy(update={"edge_features": manifest.edge_features, "weighted": manifest.weighted})
    check_like(graph, manifest, str(store.location))
    span = manifest.time
    properties = {
        "several graphs": (bool(graph.graphs), bool(manifest.graphs)),
        "directed edges": (graph.directed, manifest.directed),
        "weighted edges": (graph.weighted, manifest.weighted),
        "these --kinds": (tuple(graph.kinds or ()), manifest.kinds or ()),
        "times": (graph.dated is not None, span is not None),
        "dates for times": (bool(graph.dated), bool(span and span.dated)),
        "these tables, columns and links": (_typed(graph), _typed(manifest)),
    }
    for what, (own, stored) in properties.items():
        if own != stored:
            raise InputError(f"{graph.source}: of it and {store.location}, only one has {what}. Make them agree.")
    if span and manifest.held_out:
        raise InputError(f"{store.location}: holds its later edges out, so none can be added. Shard it without that.")


def _typed(graph: StagedGraph | Manifest) -> list[object]:
    tables = [(table.name, [(column.name, column.width) for column in table.columns]) for table in graph.tables]
    relations = [(relation.name, relation.source, relation.target, relation.width) for relation in graph.relations]
    return [tables, relations] if tables else []


@dataclass(frozen=True)
class LabelMap:
    """The mapping from the input's label columns to the store's. New classes come after the store's own."""

    given: Labels
    #: The store's label columns, with any new classes.
    stored: Labels

    @staticmethod
    def of(graph: StagedGraph, store: Store) -> "LabelMap":
        """Match the input's labels to the store's by name, and refuse those that do not fit."""
        stored = {level: list(columns) for level, columns in store.manifest.labels.items()}
        for level, columns in graph.labels.items():
            known = [names.plain(column.name) for column in stored.get(level, [])]
            for column in columns:
                if names.plain(column.name) not in known:
                    problem = f'has the {level} label "{column.name}", which {store.location} lacks'
                    raise InputError(f"{graph.source}: {problem}. Pass it to --ignore.")
                index = known.index(names.plain(column.name))
                stored[level][index] = _with_classes(stored[level][index], column, graph.source)
        return LabelMap(graph.labels, stored)

    def gives(self, level: Level, column: LabelColumn) -> bool:
        """Return whether the input has this one of the store's label columns."""
        return any(names.plain(one.name) == names.plain(column.name) for one in self.given.get(level, []))

    def __call__(self, rows: pa.Table, level: Level) -> pa.Table:
        """Return the rows with the store's columns `label_J` in place of their own."""
        given = {names.plain(one.name): (index, one) for index, one in enumerate(self.given.get(level, []))}
        mapped = rows.drop_columns([name for name in rows.column_names if name.startswith("label_")])
        for index, column in enumerate(self.stored.get(level, [])):
            arrow_type = pa.float64() if column.classes is None else pa.int32()
            values = pa.nulls(len(rows), arrow_type)
            if names.plain(column.name) in given:
                position, own = given[names.plain(column.name)]
                values = _recoded(rows[f"label_{position}"], own, column).cast(arrow_type)
            mapped = mapped.append_column(f"label_{index}", values)
        return mapped


def _with_classes(stored: LabelColumn, given: LabelColumn, source: str) -> LabelColumn:
    """Return a stored label column with the input's new classes added."""
    has_words = any(isinstance(label, str) for label in given.classes or ())
    if stored.classes is None:
        fits = not has_words
        classes = None
    else:
        stores_words = any(isinstance(label, str) for label in stored.classes)
        fits = given.classes is not None and (stores_words or not has_words or not stored.classes)
        added = [str(label) if stores_words else label for label in given.classes or ()]
        classes = list(dict.fromkeys([*stored.classes, *added]))
    if not fits:
        holds = "words" if stored.classes is None else "words or values"
        raise InputError(f'{source}: the label "{given.name}" holds {holds}, and the store\'s does not. Correct it.')
    return stored.model_copy(update={"classes": classes})


def _recoded(values: pa.ChunkedArray, given: LabelColumn, stored: LabelColumn) -> pa.Array:
    """Return the input's encoded labels as the store encodes them."""
    if given.classes is None:
        return values
    if stored.classes is None:
        return pa.array(given.classes, pa.float64()).take(values)
    index_of = {str(label): index for index, label in enumerate(stored.classes)}
    return pa.array([index_of[str(label)] for label in given.classes], pa.int32()).take(values)


def like_stored(ids: pa.Array, stored_type: pa.DataType, source: str) -> pa.Array:
    """Return the ids in the type of the store's ids. If those are integers, refuse any id that is not."""
    if stored_type == pa.int64() and ids.type != stored_type and len(odd := ids.filter(~matches(ids, INTEGER))):
        raise InputError(f'{source}: the store\'s ids are integers, and "{odd[0].as_py()[:60]}" is not. Correct it.')
    return ids.cast(stored_type)


def differing_rows(given: pa.ChunkedArray, stored: pa.ChunkedArray, space: FeatureSpace) -> np.ndarray:
    """Return a mask of the rows in which two columns of features differ."""
    lists = as_array(given)
    values, kept = (x.flatten().to_numpy() for x in (lists, as_array(stored)))
    differs = ~np.isclose(values, kept, rtol=0, atol=TEXT_TOLERANCE if space.text_model else 0, equal_nan=True)
    owners = pc.list_parent_indices(lists).to_numpy()[differs] if differs.any() else []
    return np.isin(np.arange(len(lists)), owners)


def differing_labels(given: pa.ChunkedArray, stored: pa.ChunkedArray) -> np.ndarray:
    """Return a mask of the rows in which two columns of labels differ. A blank equals only a blank."""
    both_blank = pc.and_(given.is_null(), stored.is_null())
    return ~pc.or_(pc.equal(given, stored).fill_null(False), both_blank).to_numpy()


def stored_name(store: Store, node: int) -> str:
    """Name one of the store's nodes for a message."""
    name = str(store.take("nodes", ["id"], np.array([node]))["id"][0])[:60]
    if not store.manifest.tables:
        return f'node "{name}"'
    table = store.manifest.tables[int(NodeTypeIndex(store.manifest).type_of(np.array([node]))[0])]
    return f'row "{name}" of table "{table.name}"'


def other_values(graph: StagedGraph, item: str, what: str) -> InputError:
    """Return the error for an item that the store has already, but with other values."""
    return InputError(
        f"{graph.source}: {item} is in the store already, with other {what}. An append changes no such row: leave this "
        "one out, or shard the whole export with --like."
    )


def find_matches(given: np.ndarray, stored: np.ndarray) -> np.ndarray:
    """Return for each given hash the position of a stored one that equals it, or -1. No stored one stands for two."""

    def numbered(hashes: np.ndarray) -> pa.Array:
        return pa.array(mix_hashes(hashes, pd.Series(hashes).groupby(hashes, sort=False).cumcount().to_numpy()))

    candidates = np.flatnonzero(pc.is_in(pa.array(stored), pa.array(given)))
    return np.r_[candidates, -1][pc.index_in(numbered(given), numbered(stored[candidates])).fill_null(-1).to_numpy()]


@dataclass(frozen=True)
class Overlap:
    """The rule for appended rows that match stored ones: they are further events, or come from a newer export."""

    #: The input's name, for messages.
    source: str
    #: The value of `--overlap`, or else the one that the store remembers.
    choice: OverlapChoice
    #: Whether the input only repeats files that the store has ingested before.
    is_repeat: bool

    @property
    def replaces(self) -> bool:
        """Whether the input's values win. Those of a repeated export do not, for a newer one may have come since."""
        return self.choice == "replace" and not self.is_repeat

    def find_repeats(self, given: np.ndarray, stored: np.ndarray, is_seen: np.ndarray | bool, what: str) -> np.ndarray:
        """Return for each given row the position of the stored row that it repeats, or -1 if it is to be added.

        Args:
            given: The identities of the input's rows, which have no key.
            stored: The identities of the store's rows.
            is_seen: A mask of the rows from files that the store has ingested before. Those are always repeats.
            what: What the rows are, for a message.
        """
        matches = find_matches(given, stored)
        if self.choice == "replace" or self.is_repeat:
            return matches
        is_seen = np.broadcast_to(is_seen, len(given))
        repeats = np.full(len(given), -1)
        repeats[is_seen] = find_matches(given[is_seen], stored)
        if self.choice is None and np.sum(matches >= 0) > np.sum(repeats >= 0):
            raise self.undecided(f"some {what} equal those of the store")
        return repeats

    def refuse_corrections(
        self, repeats: np.ndarray, given: np.ndarray, stored: np.ndarray, what: str, is_past: np.ndarray | bool = False
    ) -> None:
        """Refuse a newer export that has other rows in the place of some stored ones.

        Without a key, a corrected row matches nothing, and so would count twice. Further events may stand in the same
        place too, but only at the store's latest time, and then they repeat fewer stored rows than they leave out.

        Args:
            repeats: What `find_repeats` gave.
            given: Where each of the input's rows stands: at which time, and for an edge between which nodes.
            stored: Where each of the store's rows stands.
            what: What the rows are, for a message.
            is_past: A mask of the stored rows that state a time of their own before the latest one.
        """
        if not self.replaces:
            return
        is_lacking = np.isin(stored, given[repeats < 0])
        is_lacking[repeats[repeats >= 0]] = False
        if 0 < is_lacking.sum() <= np.sum(repeats >= 0) or np.any(is_lacking & is_past):
            raise InputError(
                f"{self.source}: some {what} seem to be corrections of stored ones, which an append cannot change. "
                "Shard the whole export with --like, or append only the further rows with --overlap add."
            )

    def refuse_restamped(self, repeats: np.ndarray, given: np.ndarray, stored: np.ndarray, what: str) -> None:
        """Refuse input that repeats no stored row, but has rows that differ from some only in cells that are not kept.

        That is how a second export looks if a column holds the time of the export. `repeats` is what `find_repeats`
        gave, and `given` and `stored` are hashes of what the store keeps of each row.
        """
        if self.choice == "add" or np.any(repeats >= 0):
            return
        if np.sum(find_matches(given, stored) >= 0) > (0 if self.replaces else MAX_CHANCE_MATCHES):
            raise InputError(
                f"{self.source}: some {what} nearly equal those of the store, but none in every cell, so they could "
                "count twice. Pass --overlap add if these are further events. If this is a newer export in which a "
                "column changes each time, such as the time of the export, shard the whole export with --like. Remove "
                "that column from the files first, so that later exports can be appended."
            )

    def undecided(self, problem: str) -> InputError:
        """Return the error that asks the user to choose `--overlap`."""
        return InputError(
            f"{self.source}: {problem}. Pass --overlap add if these are further events, so that rows are added and "
            "weights add up. Pass --overlap replace if this is a newer export, whose values win. The store will "
            "remember your choice."
        )
