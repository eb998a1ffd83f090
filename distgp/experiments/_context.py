"""What a job hands to an experiment."""

from dataclasses import dataclass

from distgp.executor import Executor
from distgp.io.location import Location
from distgp.store.reader import Store


@dataclass(frozen=True)
class ExperimentContext:
    #: The job's stores by name, in its order.
    stores: dict[str, Store]
    #: The results of the job's "pretrain", "meta" and "tune" sections, where it has them.
    outputs: dict[str, Location]
    executor: Executor
    seed: int
    #: Removed when the experiment ends.
    scratch: Location
