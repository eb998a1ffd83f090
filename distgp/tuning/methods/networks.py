"""Train a whole network for one task: what the tuners that change the encoder share."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from distgp.io.tensors import Tensors
from distgp.nn.optim import adamw, minimise
from distgp.nn.sparse import pool
from distgp.sampling import keys
from distgp.sampling.batches import GraphBatch, TreeBatch
from distgp.sampling.item_trees import item_trees
from distgp.tasks.task import PaddedTasks, Task
from distgp.tuning.base import TunerConfig, TunerContext, join_ends

Batch = TreeBatch | GraphBatch
#: Items per batch outside training. Nodes share most of their trees; pairs and graphs may share nothing.
BLOCKS = {"node": 8192, "edge": 2048, "graph": 512}


class NetworkConfig(TunerConfig):
    steps: int = Field(100, ge=0)
    lr: PositiveFloat = 0.003
    weight_decay: NonNegativeFloat = 0.0
    #: Examples per step; a smaller task trains on all of its own.
    batch_size: PositiveInt = 256
    #: Steps between looks at the validation labels, if the task has any.
    check_every: PositiveInt = 5
    #: With validation labels, stop after this many steps without a better score.
    patience: PositiveInt | None = None


def item_batch(context: TunerContext, items: Tensor, key: int) -> Batch:
    """Whole graphs, or the trees of nodes or pairs. A pair's own edge is absent from its trees."""
    sampler, items = context.sampler, items.to(context.graph.device)
    if context.level == "graph":
        return sampler.graphs(items)
    return sampler.attach(item_trees(context.graph, items, list(sampler.fanout), key))


def fixed_batches(context: TunerContext, items: Tensor) -> Iterator[Batch]:
    """Any number of items for scoring. An item gets the same input on every call."""
    key = keys.subkey(context.seed, "scoring")
    return (item_batch(context, block, key) for block in items.split(BLOCKS[context.level]))


def read_out(h: Tensor, batch: Batch, level: str, pooling: str) -> Tensor:
    """One vector per item from the encoder's output. A pair's is twice as wide."""
    if isinstance(batch, GraphBatch):
        return pool(h, batch.ptr, pooling)
    return join_ends(h.unflatten(0, (-1, 2))) if level == "edge" else h


def seeded(context: TunerContext, purpose: str) -> AbstractContextManager[None]:
    """Inside, new weights and dropout follow from the run's seed, whichever tasks came before."""
    return keys.seeded(keys.subkey(context.seed, purpose), context.device)


def train_network(
    network: nn.Module,
    loss: Callable[[Batch, Tensor], Tensor],
    task: Task,
    config: NetworkConfig,
    context: TunerContext,
    outputs: Callable[[Batch], Tensor] | None = None,
) -> tuple[Tensors, int]:
    """Adam on `loss(batch, labels)`, over the parameters that require gradients. Returns the state and its step.

    That is the last step; or with validation labels the latest of the best, judged in eval mode by `outputs`, which
    gives a batch's [items, classes] logits or [items, 1] values and is by default the network itself.
    """
    optimiser = adamw([p for p in network.parameters() if p.requires_grad], config.lr, config.weight_decay)
    merit = _judge(task, context, outputs or network) if task.validation else None
    best, improved = -math.inf, 0
    kept: tuple[Tensors, int] | None = None
    with seeded(context, "dropout"):
        for step in range(config.steps + 1):
            if step:
                rows = keys.epoch_batch(context.seed, step - 1, len(task.train.labels), config.batch_size)
                batch = item_batch(context, task.train.items[rows], keys.subkey(context.seed, step, "trees"))
                network.train()
                with torch.enable_grad():
                    minimise(optimiser, loss(batch, task.train.labels[rows].to(context.device)))
            if step == config.steps or (merit and step % config.check_every == 0):
                network.eval()
                now = merit() if merit else 0.0
                if kept is None or now >= best:
                    kept = {name: tensor.clone() for name, tensor in network.state_dict().items()}, step
                if now > best:
                    best, improved = now, step
                if config.patience and step - improved >= config.patience:
                    break
    assert kept is not None
    return kept


def _judge(task: Task, context: TunerContext, outputs: Callable[[Batch], Tensor]) -> Callable[[], float]:
    held = PaddedTasks.of([task], context.device, validation=True)
    batches = list(fixed_batches(context, held.items))

    @torch.no_grad()
    def merit() -> float:
        return float(held.validation_score(held.gather(torch.cat([outputs(batch) for batch in batches]))))

    return merit
