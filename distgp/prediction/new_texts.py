"""Answer for texts that are not in the store, as if each were a new node without edges."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pandas import DataFrame

from distgp.config import digest
from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import Part
from distgp.prediction.answers import AnswerTable, ItemAnswerer
from distgp.prediction.selection import PromptsOnStore
from distgp.sampling.backends import CsrGraphStore
from distgp.sampling.graph import Graph, Prepare
from distgp.settings import Question
from distgp.store.decode import CsrArrays
from distgp.store.feature_store import FeatureStore, TensorFeatureStore
from distgp.store.graph_store import GraphStore
from distgp.store.reader import Store
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.text import embed_texts, frozen_network, text_width
from distgp.tuning.base import BLOCK, TunerSpec


def new_texts(items: Any) -> pa.Array | None:
    """Return the texts of a pandas or Arrow table whose only column is "text", and None for any other items."""
    if isinstance(items, DataFrame) and list(items.columns) == ["text"]:
        return pa.array(items["text"].astype("string"), pa.string())
    is_texts = isinstance(items, pa.Table) and items.column_names == ["text"]
    return items["text"].combine_chunks().cast(pa.string()) if is_texts else None


class _NewTexts(Graph):
    """A graph in memory, with a node for each text and no edges. Its texts are embedded as those of `like` were."""

    def __init__(self, like: Store, texts: Sequence[str]) -> None:
        own = {"fingerprint": digest("new texts"), "parts": [Part(nodes=len(texts), edges=0)], "edge_features": None}
        super().__init__(Store(like.location, like.manifest.model_copy(update=own | {"revisions": []})))
        self._own_texts = texts

    def texts(self, nodes: np.ndarray) -> list[str]:
        return [self._own_texts[node] for node in nodes]

    @cached_property
    def topology(self) -> GraphStore:
        zeros = np.zeros(self.nodes, np.float32)
        ptr, col = np.zeros(self.nodes + 1, np.int64), np.zeros(0, np.int32)
        return CsrGraphStore(CsrArrays(0, ptr, col, None, None, zeros, zeros - 1))

    @cached_property
    def undirected(self) -> GraphStore:
        return self.topology

    @cached_property
    def features(self) -> FeatureStore:
        model = self.manifest.reading.text_model
        assert model
        vectors, _ = embed_texts(frozen_network(model), self._own_texts, model.document_prefix)
        return TensorFeatureStore(self.manifest.fingerprint, torch.from_numpy(vectors))

    def _derive(self, fingerprint: str, width: int, prepare: Prepare, dtype: str) -> FeatureStore:
        with prepare() as compute:
            return TensorFeatureStore(fingerprint, torch.cat(list(self.blocks(width, compute))))

    def _discard(self, fingerprint: str) -> None:
        """Do nothing, because only `discard` has held the array."""


class _TextsAsIds(Ids):
    """Shows each of a `_NewTexts` graph's nodes by its text."""

    def __init__(self, graph: _NewTexts, texts: pa.Array) -> None:
        super().__init__(graph.store, "node")
        self._texts = texts

    def columns(self, items: Items) -> dict[str, pa.Array]:
        return {"text": self._texts.take(items.ids)}


class TextQuery:
    """A checked question about new texts. It has the same `rows` and `tables` as a `Query`."""

    def __init__(self, prompts: PromptsOnStore, question: Question, texts: pa.Array) -> None:
        manifest = prompts.store.manifest
        model = manifest.reading.text_model
        record = prompts.saved.record
        if (
            not model
            or manifest.is_relational
            or record.level != "node"
            or manifest.node_features.width != text_width(model)
        ):
            raise InputError(
                "A new text can be asked about only if the tasks are about nodes whose only feature is their text, in "
                "a graph without times or tables. Otherwise add the node with `shard --append`, and ask by its id."
            )
        if question.top or question.explain:
            raise InputError("top and explain are for items of the store. Leave them out for new texts.")
        blanks = [not (text or "").strip() for text in texts.to_pylist()]
        if any(blanks):
            raise InputError(f"Item {blanks.index(True) + 1} has no text. Give every item a text, or every item an id.")
        self._prompts = prompts
        self._graph = _NewTexts(prompts.store, texts.to_pylist())
        names = None if question.task is None else tuple(question.task)
        self._choice = prompts.choice(names, question.label, question.all_classes, "for a new text")
        self.table = AnswerTable(_TextsAsIds(self._graph, texts), self._choice.labels, ranked=False)
        self.rows = len(texts) * sum(len(task.classes or [None]) for task in self._choice.tasks)

    def tables(self, spec: TunerSpec, executor: Executor) -> Iterator[pa.Table]:
        spec = replace(spec, graph=self._graph, resident=False)
        spec.tuner.prepare()  # A tuner that answers only on its own store says so here.
        blocks = partial(Items("node", np.arange(self._graph.nodes)).blocks, BLOCK)
        answerer = ItemAnswerer(spec, self._prompts.reader, self._choice.tasks)
        return map(self.table.of, answerer.answers(blocks, executor))
