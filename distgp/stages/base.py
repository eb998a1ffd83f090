"""What all verbs share. A verb's module holds `Settings` and `execute(settings)`.

The command line, the Python function and the job file's section are all derived from the `Settings` class.
"""

import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt

from distgp.config import Config
from distgp.errors import InputError


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def listed(value: object) -> object:
    """Accept one value, or "a,b,c", where a list is wanted."""
    if isinstance(value, str):
        return [word.strip() for word in value.split(",")]
    return value if isinstance(value, list | tuple) or value is None else [value]


#: A local path or a URI.
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
#: A table: a path, or in Python a pandas or Arrow table.
TableSource = Annotated[Any, BeforeValidator(_path_as_text)]


class VerbSettings(Config):
    """A field's description is its help text."""

    #: Fields given without a flag.
    POSITIONAL: ClassVar[tuple[str, ...]] = ()
    #: Fields that name input files. In a job file they are relative to it, and their content decides what is redone.
    INPUTS: ClassVar[tuple[str, ...]] = ()
    #: Fields that Python callers may leave out, but the command line needs.
    FLAGS_REQUIRED: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def gather(cls, values: Mapping[str, Any], place: str) -> Self:
        """Validate a user's values. Those under "set" count as given directly; a method's own go to `options`."""
        extra = values.get("set") or {}
        if not isinstance(extra, Mapping):
            raise InputError(f'{place}: "set" takes a mapping of keys to values.')
        flat = {str(key).replace("-", "_"): value for key, value in {**values, **extra}.items() if key != "set"}
        if "options" in cls.model_fields:
            own = cls.model_fields.keys() - {"options"}
            options = {key: value for key, value in flat.items() if key not in own}
            flat = {key: value for key, value in flat.items() if key in own} | {"options": options}
        settings = cls.parse(flat, place)
        settings.check(place)
        return settings

    def check(self, place: str) -> None:
        """Refuse, before any work starts, what the fields' types cannot. Reads no data."""


class StageSettings(VerbSettings):
    workers: PositiveInt | Literal["auto"] = Field(
        "auto", description="1 runs in this process, more run on Ray; auto uses Ray when the job repays its start-up."
    )
    address: str | None = Field(None, description="A Ray cluster to run on. Without it a private one is started.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU where there is one.")
    seed: int = Field(0, ge=0, lt=2**63, description="Decides every random choice.")
    overwrite: bool = Field(False, description="Replace an existing output.")


class GraphSettings(StageSettings):
    """For the stages that compute on a store."""

    placement: Literal["auto", "local", "sharded", "sharded-features"] = Field(
        "auto",
        description="local: every host maps the whole store. sharded: actors hold its parts; "
        "sharded-features: all but its edges. auto goes by size.",
    )
