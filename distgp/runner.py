"""The base classes of the verbs that compute."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Generic, TypeVar

from distgp.executor import Executor
from distgp.formats.records import is_version_1_job, migrated_job
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.io.lock import remove_stale_lock
from distgp.io.output import Output, TableOutput, check_target, open_output, open_table, unfinished_settings
from distgp.settings import (
    EmbedSettings,
    MethodSettings,
    PredictSettings,
    ShardSettings,
    StageSettings,
    SuggestSettings,
)
from distgp.store.reader import Store

R = TypeVar("R")


class Runner(ABC, Generic[R]):
    """One run of a verb. Its constructor checks the settings and the input, and starts nothing."""

    settings: StageSettings
    #: The stores that `run` wants as graphs.
    stores: Sequence[Store] = ()
    #: Whether the work would repay Ray's start-up.
    large = False
    #: The smallest share of a GPU that a worker can do with.
    gpus: float = 1
    #: Whether the graphs must stay in host memory, even if they would fit a GPU.
    on_host = False

    def useful_workers(self, device: str) -> int:
        """Return the most workers that `--workers auto` should take, because more would have nothing to do."""
        return sys.maxsize if self.large else 1

    @abstractmethod
    def open_output(self) -> AbstractContextManager[Any]:
        """Claim the output, which has a `scratch` folder."""

    @abstractmethod
    def run(self, output: Any, executor: Executor, *graphs: Any, **_: Any) -> R:
        """Do the work, given one graph for each of `stores`."""


class FolderRunner(Runner[R]):
    """A runner that writes a folder, and resumes one that an interrupted run has left."""

    RECORD: ClassVar[type[Document]]
    #: All that the result depends on, as JSON values.
    identity: dict[str, Any]

    def __init__(self, settings: MethodSettings | ShardSettings) -> None:
        self.settings = settings
        self.target = Location.of(settings.out)
        remove_stale_lock(self.target)
        check_target(self.target, self.RECORD, settings.overwrite)

    def resumes_version_1(self, identity: dict[str, Any]) -> bool:
        """Take over an interrupted job of format version 1, if the target holds one, and return whether it does.

        `identity` is that of this run under the defaults of that version.
        """
        recorded = unfinished_settings(self.target, self.RECORD)
        if not is_version_1_job(recorded, identity, getattr(self.settings, "options", {})):
            return False
        self.identity = recorded
        return True

    def open_output(self) -> AbstractContextManager[Output]:
        recorded = unfinished_settings(self.target, self.RECORD)
        identity = recorded if migrated_job(recorded) == self.identity else self.identity
        return open_output(self.target, self.RECORD, identity, self.settings.overwrite)


class TableRunner(Runner[Any]):
    """A runner that writes a table and returns its path, or returns a DataFrame if there is no `out`."""

    settings: PredictSettings | EmbedSettings | SuggestSettings

    def open_output(self) -> AbstractContextManager[TableOutput]:
        return open_table(self.settings.out, self.settings.overwrite)
