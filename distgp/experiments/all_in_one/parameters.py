"""How many numbers a task learns under each prompt, beside the encoder that fine-tuning would train."""

from typing import Any, cast

from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.experiments.all_in_one.specs import floor_spec, with_method
from distgp.experiments.context import ExperimentContext, Rows
from distgp.tuning.methods.descent import HEAD_PARAMS
from distgp.tuning.methods.input_prompt import InputPrompt


class Settings(Config):
    store: str | None = None
    classes: int = Field(2, ge=2)
    tokens: PositiveInt = 10


def run(settings: Settings, context: ExperimentContext) -> Rows:
    spec = floor_spec(context, settings.store)
    encoder = sum(parameter.numel() for parameter in spec.model.encoder().parameters())
    tokens = {"tokens": settings.tokens}
    prompts: dict[str, tuple[str, dict[str, Any]]] = {
        "all-in-one": ("all-in-one", tokens),
        "all-in-one, learnable structure": ("all-in-one", tokens | {"structure": "learnable"}),
        "all-in-one, head-free": ("all-in-one", tokens | {"answer": "match"}),
        "gpf": ("gpf", {}),
        "gpf-plus": ("gpf-plus", {}),
    }
    rows = []
    for name, (method, options) in prompts.items():
        tuner = cast(InputPrompt, with_method(spec, method, options).tuner)
        sizes = {key: tensor.numel() for key, tensor in tuner.initial(settings.classes).items()}
        head = sum(sizes.get(key, 0) for key in HEAD_PARAMS)
        prompt = sum(sizes.values()) - head
        rows.append({"method": name, "prompt": prompt, "head": head, "encoder": encoder, "ratio": prompt / encoder})
    return rows
