"""What the writers of an append's nodes and of its edges share."""

from collections import Counter
from dataclasses import dataclass

from distgp.ingest.append.fit import LabelMap
from distgp.ingest.append.placing import Placement
from distgp.ingest.append.segment import SegmentWriter
from distgp.ingest.staged import StagedGraph
from distgp.ingest.steps import StepWorker
from distgp.store.reader import Store


@dataclass
class Appender:
    worker: StepWorker
    #: With routed files as its slices.
    graph: StagedGraph
    placement: Placement
    labels: LabelMap
    writer: SegmentWriter
    counts: Counter[str]
    times: list[int]

    @property
    def store(self) -> Store:
        return self.writer.store
