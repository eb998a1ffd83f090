"""AD-GCL's transfer protocol: fine-tune the job's model on other molecules, split by scaffold and scored by AUROC."""

from typing import Any

from distgp.experiments._context import ExperimentContext
from distgp.experiments._finetuning import FineTuningSettings, compare

Settings = FineTuningSettings


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    return compare(settings, context, lambda data, _: [data.scaffold_split()], auroc=True)
