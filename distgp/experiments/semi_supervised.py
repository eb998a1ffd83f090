"""AD-GCL's semi-supervised protocol: fine-tune the job's model on a small share of each fold's labels."""

from typing import Any

from pydantic import Field

from distgp.experiments._collection import Collection
from distgp.experiments._context import ExperimentContext
from distgp.experiments._finetuning import FineTuningSettings, compare
from distgp.experiments._splits import Split


class Settings(FineTuningSettings):
    folds: int = Field(10, ge=2)
    #: The share of each training part whose labels are used. There are no validation labels on top.
    share: float = Field(0.1, gt=0, lt=1)


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    def splits(data: Collection, seed: int) -> list[Split]:
        folds = data.folds(settings.folds, seed, held=settings.share)
        return [Split(fold.validation, fold.validation[:0], fold.test) for fold in folds]

    return compare(settings, context, splits)
