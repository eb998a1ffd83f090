"""Prompts that come down to one weight vector and one bias for each class."""

from collections.abc import Sequence

from torch import Tensor

from distgp.io.tensors import Tensors
from distgp.tasks.task import Task
from distgp.tuning.base import Prompt, probabilities, stack


def affine_prompts(tasks: Sequence[Task], weight: Tensor, bias: Tensor) -> list[Prompt]:
    """From padded [T, C, width] weights and [T, C] biases."""
    return [
        Prompt({"weight": weight[n, : task.outputs], "bias": bias[n, : task.outputs]}) for n, task in enumerate(tasks)
    ]


def affine_outputs(prompts: Sequence[Tensors], vectors: Tensor) -> Tensor:
    """What `Tuner.predict` returns for [items, width] vectors. A single output is a regression's value."""
    outputs = stack(prompts, "weight") @ vectors.T + stack(prompts, "bias")[..., None]
    return outputs.mT if outputs.shape[1] == 1 else probabilities(outputs, [len(prompt["bias"]) for prompt in prompts])
