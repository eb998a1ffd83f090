"""A tuner with all that it needs, in a form that travels to workers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from distgp.executor import pause
from distgp.formats.manifest import Level
from distgp.io.tensors import Tensors
from distgp.nn.model import Model
from distgp.sampling.graph import Graph
from distgp.tuning.base import PicklesFieldsOnly, Tuner, TunerContext
from distgp.tuning.methods import tuner_class

#: Items per call of `Tuner.predict`.
BLOCK = 8192
#: Tuning fills little of a GPU, so up to four workers may share one.
GPU_SHARE = 0.25


@dataclass
class TunerSpec(PicklesFieldsOnly):
    method: str
    options: Mapping[str, Any]
    model: Model
    graph: Graph
    level: Level
    device: str = "cpu"
    seed: int = 0
    start: Tensors | None = None
    #: The tuner's `state`; None until `prepared` has surveyed the graph.
    state: Tensors | None = None
    #: The class, if it is not the one that is registered for `method` today.
    kind: type[Tuner] | None = None
    #: Whether the labels have times.
    timed: bool = False
    #: In a typed graph: the tables that the tasks are about.
    tables: Sequence[str] = ()
    #: Whether timed items are read just before their times; see `Hidden.reads_before`.
    reads_before: bool = False
    #: Whether only a few items will be asked about, so that arrays which the cache lacks are not worth building.
    few_items: bool = False

    @cached_property
    def tuner(self) -> Tuner:
        kind = self.kind or tuner_class(self.method, self.model.record, self.timed)
        device = torch.device(self.device)
        tasks = (self.start, self.timed, self.tables, self.reads_before, self.few_items)
        context = TunerContext(self.model, self.graph, self.level, device, self.seed, *tasks)
        return kind(kind.Config.parse(self.options, "tune"), context, self.state)

    def prepared(self) -> tuple["TunerSpec", list[str]]:
        """This spec with its state fitted and its shared arrays cached, and the tuner's notes for the user."""
        notes = self.tuner.prepare()
        self.state = {name: tensor.cpu() for name, tensor in self.tuner.state.items()}
        return self, notes

    @torch.no_grad()
    def bind_prompts(self, prompts: Sequence[Tensors]) -> Callable[[Tensor], Tensor]:
        """`Tuner.bind_prompts`, from and to the CPU."""
        placed = [{name: tensor.to(self.device) for name, tensor in prompt.items()} for prompt in prompts]
        predict = torch.no_grad()(self.tuner.bind_prompts(placed))

        def on_block(items: Tensor) -> Tensor:
            pause()
            outputs = predict(items).cpu()
            pause()
            return outputs

        return on_block

    def predict(self, prompts: Sequence[Tensors], items: Tensor) -> Tensor:
        """`Tuner.predict` for any number of items, from and to the CPU."""
        blocks = list(map(self.bind_prompts(prompts), items.split(BLOCK)))
        return blocks[0] if len(blocks) == 1 else torch.cat([block.mT for block in blocks], 2).mT
