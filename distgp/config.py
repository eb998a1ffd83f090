"""Typed settings with helpful errors, and registries of named methods."""

import difflib
import hashlib
import importlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from distgp.errors import InputError

T = TypeVar("T")
#: A message lists at most so many of the valid tasks or labels.
MAX_CHOICES = 50


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The nearest known word as a question, or else the list of all of them."""
    names = sorted(set(known))
    near = difflib.get_close_matches(word.lower(), names, n=1)
    return f'Did you mean "{near[0]}"?' if near else f"Choose from: {', '.join(names)}."


def choices(known: Iterable[object], near: object = None) -> str:
    """The user's own names, quoted, for a message. Of too many, those most like `near` are shown."""
    names = list(dict.fromkeys(map(str, known)))
    shown = names[:MAX_CHOICES]
    if len(names) > MAX_CHOICES and near is not None:
        shown = difflib.get_close_matches(str(near), names, MAX_CHOICES, cutoff=0)
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return ", ".join(f'"{name[:60]}"' for name in shown) + more


def digest(*parts: object) -> str:
    """A stable hash of JSON-like values, for fingerprints and cache keys."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Config(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], place: str) -> Self:
        """Validate `values`; an error names `place` and the key."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            # A mistyped key also shows up as a missing one, so it is reported first.
            first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            key = str(first["loc"][0]) if first["loc"] else ""
            cause = first["msg"].removeprefix("Value error, ").rstrip(".")
            if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
                known = [field.alias or name for name, field in cls.model_fields.items()]
                message = f'unknown setting "{key}". {did_you_mean(key, known)}'
            elif first["type"] == "missing":
                message = f'"{".".join(map(str, first["loc"]))}" is required.'
            elif key:
                message = f'"{key}" is {repr(values.get(key))[:80]}: {cause[0].lower()}{cause[1:]}.'
            else:
                message = f"{cause}."
            raise InputError(f"{place}: {message}") from None


def split_options(
    options: Mapping[str, Any], configs: Sequence[type[Config]], place: str, also: Iterable[str] = ()
) -> list[dict]:
    """Give each option to the first of `configs` that has such a field. `also` names further keys worth suggesting."""
    shares: list[dict] = [{} for _ in configs]
    for name, value in options.items():
        owners = [share for share, config in zip(shares, configs, strict=True) if name in config.model_fields]
        if not owners:
            known = [*also, *(field for config in configs for field in config.model_fields)]
            raise InputError(f'{place}: unknown setting "{name}". {did_you_mean(name, known)}')
        owners[0][name] = value
    return shares


def with_nested(values: Any, path: str, value: Any, remove: bool = False) -> Any:
    """A copy of `values` with `value` at a `path` such as "a.b.c". A list on the way stands for each of its items."""
    if isinstance(values, list):
        return [with_nested(item, path, value, remove) for item in values]
    if not isinstance(values, Mapping):
        raise InputError(f'"{path}" cannot be set inside {values!r}, which is not a section of settings.')
    name, _, rest = path.partition(".")
    if rest:
        return {**values, name: with_nested(values.get(name) or {}, rest, value, remove)}
    if remove:
        return {key: item for key, item in values.items() if key != name}
    return {**values, name: value}


class Registry(Generic[T]):
    """Classes by name. Built-in ones are given as "module:Class" and imported on first use."""

    #: Users' own classes, by what they are and by name. A job takes these along to its workers.
    ADDED: ClassVar[dict[tuple[str, str], Any]] = {}

    def __init__(self, what: str, built_in: dict[str, str]) -> None:
        self.what = what
        self._built_in = built_in

    def names(self) -> list[str]:
        return [*self._built_in, *(name for what, name in self.ADDED if what == self.what)]

    def is_built_in(self, name: str) -> bool:
        return name in self._built_in

    def add(self, name: str, value: T, base: type) -> None:
        if not (isinstance(value, type) and issubclass(value, base)):
            raise InputError(f'"{name}" must be registered with a subclass of distgp.{base.__name__}, not {value!r}.')
        if name in self._built_in:
            raise InputError(f'"{name}" is a built-in {self.what}. Register yours under another name.')
        self.ADDED[self.what, name] = value

    def __getitem__(self, name: str) -> T:
        if (self.what, name) in self.ADDED:
            return self.ADDED[self.what, name]
        if name not in self._built_in:
            raise InputError(f'Unknown {self.what} "{name}". {did_you_mean(name, self.names())}')
        module, _, attribute = self._built_in[name].partition(":")
        return getattr(importlib.import_module(module), attribute)


class MethodDefaults:
    """A method's measured defaults, and named sets of settings that replace them, such as its paper's."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    @classmethod
    def preset(cls, name: str | None, place: str) -> Mapping[str, Any]:
        if name is not None and name not in cls.PRESETS:
            known = did_you_mean(name, cls.PRESETS) if cls.PRESETS else "It has none."
            raise InputError(f'{place}: this method has no preset "{name}". {known}')
        return {} if name is None else cls.PRESETS[name]
