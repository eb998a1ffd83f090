"""The papers' protocols and diagnostics that are more than a chain of stages. A job's `experiment` section runs one.

The experiment "a-b" is the module `a_b`. It holds `Settings`, a `Config`, and `run(settings, lab)`, which returns the
rows of a results table as dictionaries of numbers and strings.
"""

import importlib
import pkgutil
from typing import Any

from distgp.config import did_you_mean
from distgp.errors import InputError


def experiment(name: str, place: str) -> Any:
    found = [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]
    if name not in found:
        raise InputError(f'{place}: unknown experiment "{name}". {did_you_mean(name, found)}')
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
