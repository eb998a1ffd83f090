"""Which columns form a view, how they are scaled, and each view's prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from distgp.formats.manifest import Level
from distgp.nn.encoder import NodeTypeEncoder
from distgp.representation.summaries import Segment, step_discounts
from distgp.sampling.relational import hops
from distgp.tuning.methods.auto.views.base import View
from distgp.tuning.methods.auto.views.linear import LinearView
from distgp.tuning.methods.auto.views.screened import ScreenedRidge, ScreenedTrees
from distgp.tuning.methods.relational.described import Described

#: Each family's weight before any label is seen. Its views share it.
PRIORS = {
    "summaries": 0.6,
    "own": 0.02,
    "activity": 0.04,
    "vectors": 0.5,
    "embedding": 0.04,
    "forecast": 0.25,
    "pair": 0.2,
    "trees": 0.25,
}


@dataclass(frozen=True)
class ColumnGroup:
    name: str
    prior: float
    read: Callable[[Described], Tensor]
    #: Columns that each mean something are standardised one by one, an embedding's together. Of vectors only the
    #: direction counts.
    form: Literal["columns", "embedding", "vectors"] = "columns"
    #: Made from the name, the prior, whether it is portable, and the function that gives its rows.
    view: Callable[..., View] = LinearView
    #: Multiply the standardised columns.
    factors: Tensor | None = None


def _read(segments: list[Segment], with_pair: bool, items: Described) -> Tensor:
    columns = items.columns(segments)
    return torch.cat([columns, items.between], 1) if with_pair else columns


def column_groups(
    segments: Sequence[Segment], level: Level, encoder: NodeTypeEncoder | None, regression: bool = False
) -> list[ColumnGroup]:
    """`encoder` is that of their kind, if it was trained."""
    is_pair = level == "edge"
    narrow = [segment for segment in segments if segment.part != "vectors"]
    groups = []
    if narrow:
        factors = step_discounts(narrow, 1 + is_pair)
        read = partial(_read, narrow, is_pair)
        groups.append(ColumnGroup("summaries", PRIORS["summaries"], read, "columns", ScreenedRidge, factors))
        groups.append(ColumnGroup("trees", PRIORS["trees"], read, "columns", ScreenedTrees, factors))
    own = [segment for segment in narrow if not hops(segment.path)]
    activity = [segment for segment in narrow if segment.part == "counts" and hops(segment.path) == 1]
    for name, members in (("own", own), ("activity", activity)):
        if members:
            groups.append(ColumnGroup(name, PRIORS[name], partial(_read, members, False)))
    vectors = [segment for segment in segments if segment.part == "vectors"]
    for segment in vectors:
        name = f"vectors_{'-'.join(str(step.number) for step in segment.path)}"
        groups.append(ColumnGroup(name, PRIORS["vectors"] / len(vectors), partial(_read, [segment], False), "vectors"))
    if is_pair:
        groups.append(ColumnGroup("pair", PRIORS["pair"], lambda items: items.between))
    if encoder and segments:
        groups.append(ColumnGroup("embedding", PRIORS["embedding"], Described.embeddings, "embedding"))
    if encoder and len(encoder.forecast):  # a value mostly follows one forecast, and a class several
        view = ScreenedRidge if regression else LinearView
        groups.append(ColumnGroup("forecast", PRIORS["forecast"], Described.forecasts, "embedding", view))
    return groups
