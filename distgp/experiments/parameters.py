"""How many numbers a task learns under each prompt, beside the encoder that fine-tuning would train."""

import dataclasses
from typing import Any, cast

from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.experiments._context import ExperimentContext
from distgp.experiments._prompting import in_full, open_tuner_spec
from distgp.tuning.methods.head import HEAD
from distgp.tuning.methods.input_prompt import InputPrompt


class Settings(Config):
    store: str | None = None
    classes: int = Field(2, ge=2)
    tokens: PositiveInt = 10


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    spec, tokens = open_tuner_spec(context, settings.store), {"tokens": settings.tokens}
    encoder = sum(parameter.numel() for parameter in spec.model.encoder().parameters())
    prompts: dict[str, tuple[str, dict[str, Any]]] = {
        "all-in-one": ("all-in-one", tokens),
        "all-in-one, learnable structure": ("all-in-one", tokens | {"structure": "learnable"}),
        "all-in-one, head-free": ("all-in-one", tokens | {"answer": "match"}),
        "gpf": ("gpf", {}),
        "gpf-plus": ("gpf-plus", {}),
    }
    rows = []
    for name, (method, options) in prompts.items():
        tuner = cast(InputPrompt, dataclasses.replace(spec, method=method, options=in_full(method, options)).tuner)
        sizes = {key: tensor.numel() for key, tensor in tuner.initial(settings.classes).items()}
        head = sum(sizes.get(key, 0) for key in HEAD)
        prompt = sum(sizes.values()) - head
        rows.append({"method": name, "prompt": prompt, "head": head, "encoder": encoder, "ratio": prompt / encoder})
    return rows
