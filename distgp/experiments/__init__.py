"""The papers' protocols and diagnostics that are more than a chain of stages. A job's `experiment` section runs one.

The experiment "a-b" is the module `a_b` of its paper's subpackage. It holds `Settings`, a `Config`, and
`run(settings, context)`, which returns the rows of a results table as dictionaries of numbers and strings.
"""

import importlib
from typing import Any

from distgp.config import did_you_mean
from distgp.errors import InputError

EXPERIMENTS = {
    "adgcl": ("drop-ratio", "random-labels", "semi-supervised", "transfer", "unsupervised"),
    "all_in_one": ("error-bound", "parameters", "prompt-transfer"),
    "gft": ("tree-episodes", "tree-similarity"),
}


def experiment(name: str, place: str) -> Any:
    papers = {known: paper for paper, names in EXPERIMENTS.items() for known in names}
    if name not in papers:
        raise InputError(f'{place}: unknown experiment "{name}". {did_you_mean(name, papers)}')
    return importlib.import_module(f"{__name__}.{papers[name]}.{name.replace('-', '_')}")
