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
#: The most valid tasks or labels that a message lists.
MAX_CHOICES = 50


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known word nearest to `word`, or else lists all known words."""
    names = sorted(set(known))
    near = difflib.get_close_matches(word.lower(), names, n=1)
    return f'Did you mean "{near[0]}"?' if near else f"Choose from: {', '.join(names)}."


def choices(known: Iterable[object], near: object = None) -> str:
    """Return the user's own names, quoted, for a message. If there are too many, those most like `near` are shown."""
    names = list(dict.fromkeys(map(str, known)))
    shown = names[:MAX_CHOICES]
    if len(names) > MAX_CHOICES and near is not None:
        shown = difflib.get_close_matches(str(near), names, MAX_CHOICES, cutoff=0)
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return ", ".join(f'"{name[:60]}"' for name in shown) + more


def digest(*parts: object) -> str:
    """Return a stable hash of JSON-like values, for fingerprints and cache keys."""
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
    """Return a copy of `values` with `value` set, or removed, at a `path` such as "a.b.c".

    Where the path meets a list, it goes on in each of the list's items.
    """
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

    #: Users' own classes, keyed by their registry's `what` and their name. A job takes these along to its workers.
    ADDED: ClassVar[dict[tuple[str, str], Any]] = {}

    def __init__(self, what: str, built_in: dict[str, str]) -> None:
        self.what = what
        self._built_in = built_in

    def names(self) -> list[str]:
        return [*self._built_in, *(name for what, name in self.ADDED if what == self.what)]

    def is_built_in(self, name: str) -> bool:
        return name in self._built_in

    def add(self, name: str, value: T, base: type) -> None:
        """Register a user's class under `name`. It must be a subclass of `base`."""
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
    """What `resolve_settings` needs of a pretraining or tuning method, whose `Config` class holds its defaults."""

    Config: ClassVar[type[Any]]
    #: For a method that starts as the floor by default: the values of its `Config` that switch this off.
    PLAIN: ClassVar[Mapping[str, Any]] = {}
    #: Named sets of settings, such as those of the method's paper. Each builds on `PLAIN`.
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    #: For a setting, the values that others default to once the user names it.
    IMPLIED: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    #: Pairs of settings that say one thing in two ways. Setting the first drops any earlier value of the second.
    ALTERNATIVES: ClassVar[Sequence[tuple[str, str]]] = ()

    @classmethod
    def preset(cls, name: str | None, place: str) -> Mapping[str, Any]:
        """Return the settings of the preset `name`, or none if that is None."""
        if name is not None and name not in cls.PRESETS:
            known = did_you_mean(name, cls.PRESETS) if cls.PRESETS else "It has none."
            raise InputError(f'{place}: this method has no preset "{name}". {known}')
        return {} if name is None else cls.PRESETS[name]


def resolve_settings(
    method: type[MethodDefaults],
    given: Mapping[str, Any],
    place: str,
    others: Sequence[type[Config]] = (),
    *,
    as_floor: bool = True,
    defaults: Sequence[Mapping[str, Any]] = (),
    start: Mapping[str, Any] | None = None,
    also: Iterable[str] = (),
) -> list[Any]:
    """Resolve and validate the settings of one run of `pretrain`, `tune` or `meta`.

    Later values win, in this order: the defaults of the classes, `defaults`, the start's, the preset's, the user's.

    Args:
        method: The pretraining or tuning method.
        given: The user's settings. Under the key "preset" they may name one of the method's.
        place: What an error calls these settings, such as the verb.
        others: The classes of the verb's other settings. A key belongs to the first class that has such a field.
        as_floor: If false, or under a preset, the method's `PLAIN` values replace the defaults of its class.
        defaults: Layers of defaults that no class can show, because they depend on the method or on the data.
        start: The options with which the start of `tune --start` was learned.
        also: Further keys to suggest in place of a mistyped one.

    Returns:
        An instance of the method's `Config`, followed by one of each of `others`.
    """
    given = dict(given)
    preset = method.preset(given.pop("preset", None), place)
    plain = {} if as_floor and not preset else method.PLAIN
    implied = [layer for name, layer in method.IMPLIED.items() if name in given]
    values: dict[str, Any] = {}
    for layer in (plain, *defaults, start or {}, preset, *implied, given):
        dropped = {second for first, second in method.ALTERNATIVES if first in layer}
        values = {name: value for name, value in values.items() if name not in dropped} | dict(layer)
    configs = (method.Config, *others)
    shares = split_options(values, configs, place, also)
    return [config.parse(share, place) for config, share in zip(configs, shares, strict=True)]
