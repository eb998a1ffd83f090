"""All in One's error bound: how closely a prompt can stand in for an operation g on the graph.

A prompt is fitted to minimise ‖f(prompted G) − f(g(G))‖₂, where f is the frozen encoder with mean pooling.
"""

from functools import partial
from itertools import product
from typing import Literal, cast, get_args

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from distgp.config import Config
from distgp.experiments.all_in_one.specs import floor_spec, with_method
from distgp.experiments.context import ExperimentContext, Rows
from distgp.io.tensors import Tensors
from distgp.ops.products import pool
from distgp.sampling import keys
from distgp.sampling.batches import to_device
from distgp.tasks.task import Examples, PaddedTasks, Task
from distgp.tuning.methods.descent import HEAD_PARAMS, optimise
from distgp.tuning.methods.input_prompt import MINIBATCH_NODES, InputPrompt, stack_params
from distgp.tuning.spec import TunerSpec

Operation = Literal["drop nodes", "drop edges", "mask features"]


class Settings(Config):
    store: str | None = None
    #: So many of a collection's graphs, or of a single graph's induced graphs.
    graphs: PositiveInt = 32
    #: The share of nodes, edges or feature columns that an operation removes.
    ratio: float = Field(0.2, gt=0, lt=1)
    tokens: list[PositiveInt] = Field(default=[3, 5, 10])
    insert: Literal["link", "add"] = "add"
    #: Whether one prompt must serve all graphs. Otherwise each has its own.
    shared: bool = False
    steps: PositiveInt = 100
    lr: PositiveFloat = 0.02


def embed(tuner: InputPrompt, items: Tensor, operation: Operation | None, ratio: float) -> Tensor:
    """[items, width] f(g(G)). A graph never loses its first node."""
    key = keys.subkey(tuner.context.seed, "operation")
    vectors = []
    for graphs in tuner.graphs.batches(items, MINIBATCH_NODES):
        batch = to_device(graphs.with_features(tuner.context.sampler.x.take(graphs.nodes)), tuner.device)
        edges = batch.block.pattern
        first = batch.nodes[batch.ptr[:-1]][batch.graph]
        kept = torch.ones_like(first, dtype=torch.float32)
        if operation == "drop nodes":
            kept = ((keys.uniform(key, first, batch.nodes) >= ratio) | (batch.nodes == first)).float()
            batch = batch.with_weights(kept[edges.row] * kept[edges.col])
        elif operation == "drop edges":
            ends = torch.stack([batch.nodes[edges.row], batch.nodes[edges.col]]).sort(0).values
            batch = batch.with_weights((keys.uniform(key, first[edges.row], *ends) >= ratio).float())
        elif operation == "mask features":
            columns = torch.arange(batch.x.shape[1], device=first.device)
            batch = batch.with_features(batch.x * (keys.uniform(key, first[:, None], columns) >= ratio))
        vectors.append(pool(tuner.context.encoder(batch) * kept[:, None], batch.ptr) / pool(kept[:, None], batch.ptr))
    return torch.cat(vectors)


def _errors(settings: Settings, spec: TunerSpec, items: Tensor, tokens: int, g: Operation) -> tuple[float, float]:
    """The mean error without a prompt, and at the best step with so many tokens; 0 stands for one added vector."""
    method, options = ("all-in-one", {"tokens": tokens, "insert": settings.insert}) if tokens else ("gpf", {})
    if tokens:  # the error is measured on the encoder's own output
        options |= {"normalise": False, "neutral_start": False}
    tuner = cast(InputPrompt, with_method(spec, method, {"readout": "mean", **options}).tuner)
    groups = items[None] if settings.shared else items[:, None]
    batch = PaddedTasks.of([Task("", None, Examples(group, torch.zeros(len(group)))) for group in groups], tuner.device)
    minibatches = tuner.minibatches(batch)
    original = embed(tuner, items, None, settings.ratio).unflatten(0, groups.shape)
    target = embed(tuner, items, g, settings.ratio).unflatten(0, groups.shape)

    def error(prompts: Tensors) -> Tensor:
        return (tuner.vectors(prompts, minibatches, batch) - target).norm(dim=2).mean(1)

    start = {name: tensor.to(tuner.device) for name, tensor in tuner.initial(1).items() if name not in HEAD_PARAMS}
    fitted = optimise(stack_params([start] * len(groups)), error, settings.steps, settings.lr, lambda p: -error(p))
    return float((original - target).norm(dim=2).mean()), float(error(fitted).mean())


def run(settings: Settings, context: ExperimentContext) -> Rows:
    """For each prompt: its error under each operation, and the mean share of the unprompted error that it removes."""
    spec = floor_spec(context, settings.store)
    population = spec.graph.graphs or spec.graph.nodes
    items = torch.randperm(population, generator=keys.generator(context.seed, "graphs"))[: settings.graphs]
    operations = get_args(Operation)
    cases = list(product([0, *settings.tokens], operations))
    errors = dict(zip(cases, context.starmap(partial(_errors, settings, spec, items), cases), strict=True))
    rows = [{"prompt": "none", **{g: errors[0, g][0] for g in operations}, "reduction": 0.0}]
    for tokens in (0, *settings.tokens):
        name = f"{tokens} tokens" if tokens else "one vector"
        shares = [1 - after / before for before, after in (errors[tokens, g] for g in operations) if before > 0]
        reduction = sum(shares) / max(1, len(shares))
        rows.append({"prompt": name, **{g: errors[tokens, g][1] for g in operations}, "reduction": reduction})
    return rows
