"""The papers' protocols and diagnostics that are more than a chain of stages. A job's `experiment` section runs one."""

from typing import TYPE_CHECKING

from distgp.config import Registry

if TYPE_CHECKING:
    from distgp.experiments.context import Experiment

EXPERIMENTS: "Registry[type[Experiment]]" = Registry(
    "experiment",
    {
        "unsupervised": "distgp.experiments.adgcl:Unsupervised",
        "transfer": "distgp.experiments.adgcl:Transfer",
        "semi-supervised": "distgp.experiments.adgcl:SemiSupervised",
        "drop-ratio": "distgp.experiments.adgcl:DropRatio",
        "random-labels": "distgp.experiments.adgcl:RandomLabels",
        "error-bound": "distgp.experiments.all_in_one:ErrorBound",
        "parameters": "distgp.experiments.all_in_one:Parameters",
        "prompt-transfer": "distgp.experiments.all_in_one:PromptTransfer",
        "tree-episodes": "distgp.experiments.gft:TreeEpisodes",
        "tree-similarity": "distgp.experiments.gft:TreeSimilarity",
    },
)
