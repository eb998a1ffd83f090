"""The public face of prompts that stay open."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pandas import DataFrame

from distgp.prediction.snapshot import LivePrompts, items_table
from distgp.settings import Question
from distgp.tuning.scores import score_table


class Predictor:
    """Answers as `distgp.predict` does, in milliseconds, on the CPU. Threads may share it.

    Args:
        prompts: The result of `distgp tune`.
        store: Another store with the same features. Default: the one tuned on.
    """

    def __init__(self, prompts: str | os.PathLike[str], *, store: str | os.PathLike[str] | None = None) -> None:
        self._prompts = LivePrompts(prompts, store)

    @property
    def tasks(self) -> DataFrame:
        """One row for each task, as `distgp.tune` returns them."""
        return score_table(self._prompts.snapshot.saved.tasks).to_pandas()

    def predict(
        self,
        items: Any = None,
        *,
        task: str | int | Sequence[str | int] | None = None,
        label: str | int | None = None,
        all_classes: bool = False,
        top: int | None = None,
        explain: bool = False,
        skip_unknown: bool = False,
    ) -> DataFrame:
        """The arguments and the rows are those of `distgp.predict`. `items` may also be a list like [{"id": "u7"}]."""
        given = {name: value for name, value in locals().items() if name in Question.model_fields}
        if isinstance(items, list) and items and isinstance(items[0], Mapping):
            items = items_table(items)
        return self._prompts.snapshot.answer(Question.parse(given, "predict"), items).to_pandas()

    def refresh(self) -> bool:
        """Take up any appended rows and updated prompts, and return whether there were any.

        Other threads get the earlier answers meanwhile, and go on getting them if this fails.
        """
        return self._prompts.refresh()
