"""One file per verb: its settings, its checks and its plan. Heavy libraries load only once a verb runs."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

VERBS = ("run", "shard", "pretrain", "meta", "tune", "predict", "embed", "report", "info", "doctor")


def stage(verb: str) -> Any:
    """The module that holds the verb's `Settings` and `execute`."""
    return importlib.import_module(f"distgp.stages.{verb}")


def as_function(verb: str) -> Callable[..., Any]:
    """The verb as a Python function with the command's arguments. A method's own settings are further keywords."""
    module = stage(verb)
    settings = module.Settings
    fields = {field.alias or name: field for name, field in settings.model_fields.items() if name != "options"}

    def function(*given: Any, **values: Any) -> Any:
        if len(given) > 1 and settings.POSITIONAL == ("stores",):
            given = (list(given),)
        named = dict(zip(settings.POSITIONAL, given, strict=False))
        if len(named) < len(given) or named.keys() & values.keys():
            raise TypeError(f"{verb}() takes only {' and '.join(settings.POSITIONAL) or 'keywords'} by position")
        return module.execute(settings.gather(named | values, verb))

    kinds = inspect.Parameter
    parameters = [
        kinds(
            name,
            kinds.POSITIONAL_OR_KEYWORD if name in settings.POSITIONAL else kinds.KEYWORD_ONLY,
            default=kinds.empty if field.is_required() else field.get_default(call_default_factory=True),
            annotation=field.annotation,
        )
        for name, field in sorted(fields.items(), key=lambda entry: entry[0] not in settings.POSITIONAL)
    ]
    parameters += [kinds("set", kinds.KEYWORD_ONLY, default=None), kinds("options", kinds.VAR_KEYWORD)]
    function.__dict__["__signature__"] = inspect.Signature(parameters)
    function.__name__, function.__qualname__, function.__module__ = verb, verb, "distgp"
    function.__doc__ = "\n".join([module.execute.__doc__, "", *(f"{k}: {v.description}" for k, v in fields.items())])
    return function
