"""Pictures of what a method learned, read from its saved tensors."""

from collections.abc import Sequence

import torch

from distgp.io.tensors import Tensors
from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.blocks import Block, Picture, clipped
from distgp.store.records import PromptsRecord, TaskRecord

#: Of a larger prompt graph, this many tokens are drawn.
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
    if "tokens" in first and record.method in ("all-in-one", "gpf", "gpf-plus"):
        tokens, structure, owner = first["tokens"], first.get("structure"), f'task "{name}"'
        if tokens.dim() == 3:  # without a head, each class has a prompt of its own
            tokens, structure = tokens[0], first["structure"][0]
            owner = f'class "{clipped((task.classes or [0])[0], 60)}" of {owner}'
        image = charts.heat(tokens.numpy(), "input feature", "token", 0.0)
        values = Picture("Prompt tokens", image, f"What {owner} learned.")
        if structure is None:
            return [values]
        image = charts.network(structure[:MAX_TOKENS, :MAX_TOKENS].numpy(), tokens[:MAX_TOKENS].norm(dim=1).numpy())
        edges = counted(int(structure.triu(1).count_nonzero()), "edge")
        caption = f"{counted(len(tokens), 'token')} of {owner}, sized by their length, and {edges} among them."
        return [Picture("Prompt graph", image, caption), values]
    if record.method != "graphprompt" or "prompt" not in first:
        return []
    if first["prompt"].dim() == 2:
        image = charts.heat((first["prompt"] - torch.eye(len(first["prompt"]))).numpy(), "output", "input", 0.0)
        return [Picture("Prompt", image, f'How far the matrix of task "{name}" has moved from the identity.')]
    vectors = torch.stack([tensors["prompt"] for _, tensors in prompts])
    image = charts.heat(vectors.numpy(), "dimension of the embedding", "task", 1.0)
    return [Picture("Prompts", image, f"The weights that {counted(len(vectors), 'task')} learned. All began at 1.")]
