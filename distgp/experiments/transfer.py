"""AD-GCL's transfer protocol: fine-tune the job's model on other molecules, split by scaffold and scored by AUROC."""

from typing import Any

from distgp.experiments._finetuning import FineTuningSettings, compare
from distgp.experiments._lab import Lab

Settings = FineTuningSettings


def run(settings: Settings, lab: Lab) -> list[dict[str, Any]]:
    return compare(settings, lab, lambda data, _: [data.scaffold_split()], auroc=True)
