"""The training loop of the tuners that change the encoder, which train a whole network for each task."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from distgp.nn.optim import adamw, minimise
from distgp.representation.context import ModelOnGraph
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch, TreeBatch
from distgp.sampling.trees import item_trees
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import Prompt, TunerConfig

Batch = TreeBatch | GraphBatch
#: The batch sizes outside training. Nodes share most of their trees, but pairs and graphs may share nothing.
EVAL_BATCH_SIZES = {"node": 8192, "edge": 2048, "graph": 512}


class NetworkConfig(TunerConfig):
    steps: int = Field(100, ge=0)
    lr: PositiveFloat
    weight_decay: NonNegativeFloat = 0.0
    #: The number of examples in a step. A smaller task trains on all of its examples.
    batch_size: PositiveInt = 256
    #: Steps between validations, if the task has labels for them.
    check_every: PositiveInt = 5
    #: With validation labels, stop after this many steps without a better score.
    patience: PositiveInt | None = None


def item_batch(context: ModelOnGraph, items: Tensor, key: int) -> Batch:
    """Return the items as whole graphs, or as the trees of nodes or pairs. A pair's trees lack its own edge."""
    sampler = context.sampler
    items = items.to(context.graph.device)
    if context.level == "graph":
        return sampler.graphs(items)
    return sampler.attach(item_trees(context.graph, items, list(sampler.fanout), key))


def fixed_batches(context: ModelOnGraph, items: Tensor) -> Iterator[Batch]:
    """Yield batches of any number of items for scoring. An item gets the same input on every call."""
    key = keys.subkey(context.seed, "scoring")
    return (item_batch(context, block, key) for block in items.split(EVAL_BATCH_SIZES[context.level]))


def seeded(context: ModelOnGraph, purpose: str) -> AbstractContextManager[None]:
    """Return a block in which new weights and dropout follow from the run's seed, whichever tasks came before."""
    return keys.seeded(keys.subkey(context.seed, purpose), context.device)


def train_network(
    network: nn.Module,
    loss: Callable[[Batch, Tensor], Tensor],
    task: Task,
    config: NetworkConfig,
    context: ModelOnGraph,
    outputs: Callable[[Batch], Tensor] | None = None,
) -> Prompt:
    """Train a network for one task by Adam.

    Args:
        network: The network, whose parameters are trained if they require gradients.
        loss: The loss of a batch and its labels.
        task: The task, with its training examples and any validation examples.
        config: The settings of the training.
        context: The model and the graph.
        outputs: A batch's [items, classes] logits or [items, 1] values for validation; by default `network`'s own.

    Returns:
        The network's state at the last step, or with validation examples at the latest step that scores best.
    """
    optimiser = adamw([p for p in network.parameters() if p.requires_grad], config.lr, config.weight_decay)
    validate = _validator(task, context, outputs or network) if task.validation else None
    best_score = -math.inf
    improved_at = 0
    prompt: Prompt | None = None
    with seeded(context, "dropout"):
        for step in range(config.steps + 1):
            if step:
                rows = keys.epoch_batch(context.seed, step - 1, len(task.train.labels), config.batch_size)
                batch = item_batch(context, task.train.items[rows], keys.subkey(context.seed, step, "trees"))
                network.train()
                with torch.enable_grad():
                    minimise(optimiser, loss(batch, task.train.labels[rows].to(context.device)))
            if step == config.steps or (validate and step % config.check_every == 0):
                network.eval()
                score = validate() if validate else 0.0
                if prompt is None or score >= best_score:
                    state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
                    prompt = Prompt(state, {"step": step} if validate else {})
                if score > best_score:
                    best_score = score
                    improved_at = step
                if config.patience and step - improved_at >= config.patience:
                    break
    assert prompt is not None
    return prompt


def _validator(task: Task, context: ModelOnGraph, outputs: Callable[[Batch], Tensor]) -> Callable[[], float]:
    examples = PaddedTasks.of([task], context.device, validation=True)
    batches = list(fixed_batches(context, examples.items))

    @torch.no_grad()
    def score() -> float:
        return float(examples.score(examples.gather(torch.cat([outputs(batch) for batch in batches]))))

    return score
