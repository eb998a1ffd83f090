"""AD-GCL's semi-supervised protocol: fine-tune the job's model on a small share of each fold's labels."""

from pydantic import Field

from distgp.experiments.adgcl import transfer
from distgp.experiments.adgcl.collection import Collection, Split
from distgp.experiments.context import ExperimentContext, Rows


class Settings(transfer.Settings):
    folds: int = Field(10, ge=2)
    #: The share of each training part whose labels are used. There are no validation labels on top.
    share: float = Field(0.1, gt=0, lt=1)


def run(settings: Settings, context: ExperimentContext) -> Rows:
    def splits(data: Collection, seed: int) -> list[Split]:
        folds = data.folds(settings.folds, seed, validation_share=settings.share)
        return [Split(fold.validation, fold.validation[:0], fold.test) for fold in folds]

    return transfer.compare(settings, context, splits)
