"""The label-free maps from the columns of a typed or timed graph to inputs, and the time scales of its relations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from distgp.formats.manifest import DAY, NO_TIME, Column, edge_types
from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn.features import DEFAULT_WIDTH, FeatureMap, RowsInMemory, fit_feature_map
from distgp.sampling.graph import Graph
from distgp.sampling.relational import draw_nodes
from distgp.store.history import History

#: A column with more numbers than this holds words or an embedding, and is not read as attributes.
MAX_ATTRIBUTES = 64
#: Standardised numbers are cut off here.
MAX_DEVIATIONS = 5.0
#: A column whose skewness is above this is logged.
SKEWED = 2.0
#: A word, a blank or a single row gets a column if at least this share of the sample has it, and as many lack it.
MIN_SHARE = 0.02
MIN_ROWS = 3
#: The most values of one category column, or single rows of one table, that get a column of their own.
MAX_WORDS = 16

#: Maps are fitted on this many nodes of each type, or on fewer if they would have more than `SAMPLE_VALUES` values.
SAMPLE_NODES = 8192
SAMPLE_VALUES = 1 << 24
#: Time scales are fitted on this many nodes, with this many links of each.
TIMED_NODES, TIMED_LINKS = 2048, 128
SCALES = 4
#: The bounds of the ratio of the longest time scale to the shortest.
MIN_RANGE, MAX_RANGE = 16, 512


class RowInputs(NamedTuple):
    #: Each column of `attributes` has a meaning of its own. In `vectors`, only a row's direction has.
    attributes: np.ndarray
    vectors: np.ndarray


def _signed_log(x: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(x)), x)


@dataclass(frozen=True)
class RowMap:
    """The map from one table's stored columns to inputs. Its tensors name stored columns by their positions.

    - `numbers`: each is logged at its `knee` if that is positive, less `mean`, times `scale`. A blank gives 0.
    - `dates`: those of the numbers that are read as days ago. A date that has not come yet counts as blank.
    - `gaps`: those of the numbers that also get a column for being blank.
    - `word_columns` and `words`: a column for each pair. `hashes`: one for each of these rows.
    - `shares`: taken from those columns of 0 and 1, so that zero is what is expected where no row is linked.
    - `wide`: these go through the `FeatureMap` under `vectors`.
    """

    tensors: Tensors

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: tensor.cpu().numpy() for name, tensor in self.tensors.items()}

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The number of attribute columns, and the number of vector columns."""
        arrays = self._arrays
        wide = len(arrays["wide"])
        attributes = sum(len(arrays[name]) for name in ("numbers", "gaps", "words", "hashes"))
        return attributes, wide and FeatureMap(under("vectors", self.tensors)).width(wide)

    def sources(self, names: Sequence[str], key: str) -> dict[str, list[str]]:
        """Return the names of the columns that the "attributes" and the "vectors" are made of.

        `names` has one for each stored value, and `key` is that of the rows' ids.
        """
        arrays = self._arrays
        positions = [*arrays["numbers"], *arrays["numbers"][arrays["gaps"]], *arrays["word_columns"]]
        wide = ", ".join(dict.fromkeys(names[position] for position in arrays["wide"]))
        attributes = [names[position] for position in positions] + [key] * len(arrays["hashes"])
        return {"attributes": attributes, "vectors": [wide] * self.widths[1]}

    def __call__(self, stored: np.ndarray, hashes: np.ndarray, times: np.ndarray) -> RowInputs:
        arrays = self._arrays
        numbers = _as_of(stored[:, arrays["numbers"]], arrays["dates"], times)
        blank = np.isnan(numbers)
        logged = arrays["knee"] > 0
        numbers[:, logged] = _signed_log(numbers[:, logged] / arrays["knee"][logged])
        numbers = ((numbers - arrays["mean"]) * arrays["scale"]).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        numbers[blank] = 0
        words = stored[:, arrays["word_columns"]] == arrays["words"]
        marks = np.concatenate([blank[:, arrays["gaps"]], words, hashes[:, None] == arrays["hashes"]], axis=1)
        vectors = torch.from_numpy(stored[:, arrays["wide"]]).nan_to_num()
        if vectors.shape[1]:
            vectors = FeatureMap(under("vectors", self.tensors))(vectors)
        return RowInputs(np.concatenate([numbers, marks - arrays["shares"]], axis=1, dtype=np.float32), vectors.numpy())


def _as_of(numbers: np.ndarray, dates: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Turn the `dates` columns into days before `times`, in place. A date that has not come yet becomes blank."""
    if len(dates):
        ago = times[:, None] / DAY - numbers[:, dates]
        numbers[:, dates] = np.where(ago >= 0, ago, np.nan)
    return numbers


def _positions(columns: Sequence[Column]) -> dict[str, np.ndarray]:
    """Return the positions of the stored columns that are numbers, dates, categories, tags and vectors."""
    types: list[str] = [one.type for one in columns]
    for index, column in enumerate(columns):
        if column.type in ("vector", "text", "tags"):
            narrow = "tags" if column.type == "tags" else "number"
            types[index] = narrow if column.width <= MAX_ATTRIBUTES else "vector"
    each = np.array(types, str).repeat([one.width for one in columns])
    if np.sum(each == "number") > DEFAULT_WIDTH:
        each[each == "number"] = "vector"
    return {name: np.flatnonzero(each == name) for name in ("number", "date", "category", "tags", "vector")}


def _is_common(counts: np.ndarray, rows: int) -> np.ndarray:
    return np.minimum(counts, rows - counts) >= max(MIN_ROWS, MIN_SHARE * rows)


def _common_values(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values[values == values], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct[order[_is_common(counts[order], len(values))][:MAX_WORDS]]


def _fit_number(values: np.ndarray) -> tuple[float, float, float]:
    """Return the knee, the mean and the scale of a column, from its values that are not blank."""
    if not len(values) or not np.ptp(values):
        return 0.0, 0.0, 0.0
    knee = 0.0
    if abs(np.mean(((values - values.mean()) / values.std()) ** 3)) > SKEWED:
        knee = float(np.quantile(np.abs(values[values != 0]), 0.25))
        values = _signed_log(values / knee)
    return knee, float(values.mean()), float(1 / values.std())


def fit_row_map(
    columns: Sequence[Column], stored: np.ndarray, hashes: np.ndarray, times: np.ndarray, dated: bool
) -> RowMap:
    """Fit the map of one table on a sample of its rows.

    Args:
        columns: The table's columns.
        stored: [n, width] the rows as paths meet them, so a row that many others link to occurs many times.
        hashes: [n] the hashes that identify the rows.
        times: [n] the times at which they are met.
        dated: Whether those times are calendar dates, and not steps. Only dates of the same sort become ages.
    """
    positions = _positions(columns)
    in_steps = np.repeat(
        [bool(one.format and one.format.style == "numbers") for one in columns], [one.width for one in columns]
    )
    numeric = np.concatenate([positions["date"], positions["number"]])
    is_date = np.isin(numeric, positions["date"]) & (in_steps[numeric] != dated)
    values = _as_of(stored[:, numeric].astype(np.float64), np.flatnonzero(is_date), times)
    fitted = np.array([_fit_number(column[~np.isnan(column)]) for column in values.T]).reshape(-1, 3)
    has_gaps = _is_common(np.isnan(values).sum(0), len(values))
    kept = (fitted[:, 2] > 0) | has_gaps

    own_rows = _common_values(hashes)
    seen = {(hashes == one).tobytes() for one in own_rows}
    words = []
    for column in positions["category"]:
        for word in _common_values(stored[:, column]):
            rows = (stored[:, column] == word).tobytes()
            if rows not in seen:  # a name, a code and a URL often all mark the same rows
                seen.add(rows)
                words.append((column, word))
    # Standardised like numbers, a column's many tags would drown out the other columns.
    words += [(column, 1) for column in positions["tags"] if _is_common(stored[:, column].sum(), len(stored))]
    arrays = {
        "numbers": numeric[kept],
        "dates": np.flatnonzero(is_date[kept]),
        "gaps": np.flatnonzero(has_gaps[kept]),
        **dict(zip(("knee", "mean", "scale"), fitted[kept].T.astype(np.float32), strict=True)),
        "word_columns": np.array([column for column, _ in words], np.int64),
        "words": np.array([word for _, word in words], np.float32),
        "hashes": own_rows,
        "wide": positions["vector"] if len(stored) else positions["vector"][:0],
    }
    marks = [*np.isnan(values).T[has_gaps], *(stored[:, at] == word for at, word in words)]
    arrays["shares"] = np.array([mark.mean() for mark in (*marks, *(hashes == one for one in own_rows))], np.float32)
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    if len(arrays["wide"]):
        distinct = np.unique(hashes, return_index=True)[1]
        rows_in_memory = RowsInMemory(torch.from_numpy(stored[distinct][:, arrays["wide"]]).nan_to_num())
        width = DEFAULT_WIDTH if len(arrays["wide"]) > DEFAULT_WIDTH else None
        tensors |= prefixed("vectors", fit_feature_map([rows_in_memory], width).tensors)
    return RowMap(tensors)


def type_columns(graph: Graph, node_type: int) -> list[Column]:
    """Return the descriptions of the columns that `Graph.columns` gives for this node type."""
    manifest = graph.manifest
    if manifest.tables:
        return manifest.tables[node_type].columns
    space = manifest.node_features
    return [] if space.origin == "degree" else [Column(name="x", type="vector", width=space.width)]


def _time_scales(links: History, until: int) -> np.ndarray | None:
    """Return a relation's time scales, or None if its links have no times.

    They range from about the gap between a node's links to about the time over which a long-lived node has had them.
    """
    has_time = links.time != NO_TIME
    if not has_time.any():
        return None
    owners = links.owners()[has_time]
    times = links.time[has_time]
    are_next = (owners[1:] == owners[:-1]) & (links.weight[has_time][1:] == 1)
    gaps = (times[:-1] - times[1:])[are_next]
    firsts = np.flatnonzero(np.r_[True, owners[1:] != owners[:-1]])
    spans = times[firsts] - np.minimum.reduceat(times, firsts)
    if not gaps.any():  # each node's links came at once
        longest = max(float(until - times.min()), MAX_RANGE)
        return np.geomspace(longest / MAX_RANGE, longest, SCALES)
    shortest = 2 * np.quantile(gaps[gaps > 0], 0.25)
    longest = max(np.quantile(spans[spans > 0], 0.9), MIN_RANGE * shortest)
    return np.geomspace(max(shortest, longest / MAX_RANGE), longest, SCALES)


def fit_inputs(graph: Graph, until: int) -> Tensors:
    """Fit all that a typed or timed graph needs without labels, from its rows up to the time `until`.

    Returns:
        The tensors of a `RowMap` under `kind.K` for each node type and `relation.R` for each relation; `scales.E`, in
        microseconds, for each timed edge type that can reach many rows; and `aged`, which says for each node type
        whether its rows have times.
    """
    manifest = graph.manifest
    drawn = []
    for node_type in range(len(manifest.tables) or 1):
        width = sum(column.width for column in type_columns(graph, node_type))
        drawn.append(draw_nodes(graph, node_type, until, min(SAMPLE_NODES, SAMPLE_VALUES // (width + 1))))
    met = [[(nodes, np.full(len(nodes), until))] for nodes in drawn]
    tensors: Tensors = {}
    for step in edge_types(manifest.relations):
        nodes = drawn[step.start][: len(drawn[step.end]) * 8 + TIMED_NODES if step.to_one else TIMED_NODES]
        links = graph.history.up_to(nodes, np.full(len(nodes), until), step.number, TIMED_LINKS)
        if step.to_one:
            met[step.end].append((links.src, np.where(links.time == NO_TIME, until, links.time)))
        elif (scales := _time_scales(links, until)) is not None:
            tensors[f"scales.{step.number}"] = torch.from_numpy(scales)
        if step.number % 2 == 0:
            columns = [Column(name="x", type="vector", width=step.width)] if step.width else []
            values = links.values[:, : step.width]
            mapping = fit_row_map(columns, values, np.arange(len(values)), links.time, dated=False)
            tensors |= prefixed(f"relation.{step.relation}", mapping.tensors)
    for node_type, samples in enumerate(met):
        nodes, times = map(np.concatenate, zip(*samples, strict=True))
        stored = graph.columns(node_type, nodes)
        dated = bool(manifest.time and manifest.time.dated)
        mapping = fit_row_map(type_columns(graph, node_type), stored, graph.node_hashes[nodes], times, dated)
        tensors |= prefixed(f"kind.{node_type}", mapping.tensors)
    tensors["aged"] = torch.tensor([bool((graph.node_times[nodes] != NO_TIME).any()) for nodes in drawn])
    return tensors
