"""The settings of GFT's two stages, as its experiments take them."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from distgp.pretraining.spec import PretrainSpec
from distgp.tuning.methods.gft import Gft, GftConfig


def _pretraining(options: dict[str, Any]) -> dict[str, Any]:
    PretrainSpec.resolve("gft", options, place="experiment.pretrain")
    return options


def _tuning(options: dict[str, Any]) -> dict[str, Any]:
    given, place = dict(options), "experiment.tune"
    preset = Gft.preset(given.pop("preset", None), place)
    return GftConfig.parse({**Gft.DEFAULTS, **preset, **given}, place).model_dump(mode="json")


#: Options of `distgp pretrain --method gft`, and of `distgp tune --method gft`.
Pretraining = Annotated[dict[str, Any], AfterValidator(_pretraining), Field(default={})]
Tuning = Annotated[dict[str, Any], AfterValidator(_tuning), Field(default={}, validate_default=True)]
