"""All in One's error bound: how closely a prompt can stand in for an operation g on the graph.

A prompt is fitted to minimise ‖f(prompted G) − f(g(G))‖₂, where f is the frozen encoder with mean pooling.
"""

import dataclasses
import itertools
from typing import Any, Literal, cast, get_args

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from distgp.config import Config
from distgp.experiments._context import ExperimentContext
from distgp.experiments._prompting import in_full, open_tuner_spec
from distgp.io.tensors import Tensors
from distgp.nn.sparse import pool
from distgp.sampling import keys
from distgp.sampling.batches import to_device
from distgp.tasks.task import Examples, PaddedTasks, Task
from distgp.tuning.methods.descent import descend
from distgp.tuning.methods.head import HEAD
from distgp.tuning.methods.input_prompt import PIECE_NODES, InputPrompt, stacked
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


def operated(tuner: InputPrompt, items: Tensor, operation: Operation | None, ratio: float) -> Tensor:
    """[items, width] f(g(G)). A graph never loses its first node."""
    context, vectors = tuner.context, []
    key = keys.subkey(context.seed, "operation")
    for graphs in tuner.graphs.pieces(items, PIECE_NODES):
        batch = to_device(graphs.with_features(context.sampler.x.take(graphs.nodes)), tuner.device)
        nodes, pattern, first = batch.nodes, batch.block.pattern, batch.nodes[batch.ptr[:-1]][batch.graph]
        kept = torch.ones_like(nodes, dtype=torch.float32)
        if operation == "drop nodes":
            kept = ((keys.uniform(key, first, nodes) >= ratio) | (nodes == first)).float()
            batch = batch.with_weights(kept[pattern.row] * kept[pattern.col])
        elif operation == "drop edges":
            ends = torch.stack([nodes[pattern.row], nodes[pattern.col]]).sort(0).values
            batch = batch.with_weights((keys.uniform(key, first[pattern.row], *ends) >= ratio).float())
        elif operation == "mask features":
            columns = torch.arange(batch.x.shape[1], device=nodes.device)
            batch = batch.with_features(batch.x * (keys.uniform(key, first[:, None], columns) >= ratio))
        vectors.append(pool(context.encoder(batch) * kept[:, None], batch.ptr) / pool(kept[:, None], batch.ptr))
    return torch.cat(vectors)


def _errors(shared: tuple[Settings, TunerSpec, Tensor], case: tuple[int, Operation]) -> tuple[float, float]:
    """The mean error without a prompt, and at the best step with so many tokens; 0 stands for one added vector."""
    (settings, spec, items), (tokens, operation) = shared, case
    method, options = ("all-in-one", {"tokens": tokens, "insert": settings.insert}) if tokens else ("gpf", {})
    spec = dataclasses.replace(spec, method=method, options=in_full(method, {"readout": "mean", **options}))
    tuner = cast(InputPrompt, spec.tuner)
    groups = items[None] if settings.shared else items[:, None]
    batch = PaddedTasks.of([Task("", None, Examples(group, torch.zeros(len(group)))) for group in groups], tuner.device)
    pieces = tuner.lay_out(batch)
    plain, wanted = (
        operated(tuner, items, one, settings.ratio).unflatten(0, groups.shape) for one in (None, operation)
    )

    def error(prompts: Tensors) -> Tensor:
        return (tuner.vectors(prompts, pieces, batch) - wanted).norm(dim=2).mean(1)

    start = {name: tensor.to(tuner.device) for name, tensor in tuner.initial(1).items() if name not in HEAD}
    fitted = descend(stacked([start] * len(groups)), error, settings.steps, settings.lr, merit=lambda p: -error(p))
    return float((plain - wanted).norm(dim=2).mean()), float(error(fitted).mean())


def run(settings: Settings, context: ExperimentContext) -> list[dict[str, Any]]:
    """For each prompt: its error under each operation, and the mean share of the unprompted error that it removes."""
    spec, operations = open_tuner_spec(context, settings.store), get_args(Operation)
    population = spec.graph.graphs or spec.graph.nodes
    items = torch.randperm(population, generator=keys.generator(context.seed, "graphs"))[: settings.graphs]
    cases = list(itertools.product([0, *settings.tokens], operations))
    errors = dict(zip(cases, context.executor.map(_errors, (settings, spec, items), cases), strict=True))
    rows = [{"prompt": "none", **{operation: errors[0, operation][0] for operation in operations}, "reduction": 0.0}]
    for tokens in (0, *settings.tokens):
        found = {operation: errors[tokens, operation] for operation in operations}
        shares = [1 - after / before for before, after in found.values() if before > 0]
        rows.append(
            {"prompt": f"{tokens} tokens" if tokens else "one vector"}
            | {operation: after for operation, (_, after) in found.items()}
            | {"reduction": sum(shares) / max(1, len(shares))}
        )
    return rows
