"""Pictures of what a method learned, read from its saved tensors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from distgp.report import charts
from distgp.report.blocks import Block, Picture, clipped, counted
from distgp.store.records import PromptsRecord, TaskRecord
from distgp.training.tensors import Tensors

MAX_TOKENS = 100


def model_pictures(tensors: Tensors) -> list[Block]:
    """GFT's vocabulary: how often each code was chosen."""
    counts = next((tensor for name, tensor in tensors.items() if name.endswith("code_counts")), None)
    if counts is None or not counts.sum() > 0:
        return []
    heads = counts.reshape(-1, counts.shape[-1]).double()
    shares = (heads / heads.sum(1, keepdim=True).clamp(min=1e-12)).sort(descending=True).values
    series = {f"head {number}": row.tolist() for number, row in enumerate(shares[: len(charts.COLOURS)])}
    image = charts.columns(series, "code, commonest first", "share of choices", shares=True)
    return [
        Picture("Vocabulary", image, f"{int((heads > 0).sum()):,} of {counted(heads.numel(), 'code')} were chosen.")
    ]


def prompt_pictures(record: PromptsRecord, prompts: Sequence[tuple[TaskRecord, Tensors]]) -> list[Block]:
    """From some tasks' prompts: All in One's prompt graph, or GraphPrompt's reweighting."""
    if not prompts:
        return []
    task, first = prompts[0]
    name = clipped(task.name, 60)
    if "tokens" in first:
        tokens = first["tokens"].reshape(-1, *first["tokens"].shape[-2:])[0, :MAX_TOKENS].float()
        values = charts.heat(tokens.numpy(), "input feature", "token", 0.0)
        pictures: list[Block] = [Picture("Prompt tokens", values, f'What task "{name}" learned.')]
        if record.method == "all-in-one":
            image = charts.network(_token_edges(tokens, first, record.options).numpy(), tokens.norm(dim=1).numpy())
            caption = f'The tokens of task "{name}", sized by their length, and the edges among them.'
            pictures.insert(0, Picture("Prompt graph", image, caption))
        return pictures
    if record.method != "graphprompt" or "prompt" not in first:
        return []
    if first["prompt"].dim() == 2:
        image = charts.heat((first["prompt"] - torch.eye(len(first["prompt"]))).numpy(), "output", "input", 0.0)
        return [Picture("Prompt", image, f'How far the matrix of task "{name}" has moved from the identity.')]
    vectors = torch.stack([tensors["prompt"] for _, tensors in prompts])
    image = charts.heat(vectors.numpy(), "dimension of the embedding", "task", 1.0)
    return [Picture("Prompts", image, f"The weights of the first {counted(len(vectors), 'task')}. All began at 1.")]


def _token_edges(tokens: Tensor, prompt: Tensors, options: Mapping) -> Tensor:
    count = len(tokens)
    if "structure" in prompt:
        return prompt["structure"].reshape(-1, *prompt["structure"].shape[-2:])[0, :count, :count].sigmoid()
    similarity = (tokens @ tokens.T).sigmoid()
    return similarity * (similarity > 0.3) * (options.get("structure") != "none")
