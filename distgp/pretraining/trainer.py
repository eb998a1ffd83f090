"""The one training loop. It serves every objective, on one worker or many."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import Tensor

from distgp.allocator import reuse_freed_memory
from distgp.errors import DistgpError
from distgp.io.location import Location
from distgp.io.tensors import Tensors, prefixed
from distgp.nn.adam import Adam
from distgp.nn.norm import BatchNorm
from distgp.pretraining.objectives.base import Objective
from distgp.pretraining.schedule import Draw
from distgp.sampling import keys
from distgp.sampling.batches import moved
from distgp.sampling.sampler import Sampler
from distgp.store.checkpoints import Checkpoints
from distgp.store.metrics import ACTIVITIES
from distgp.store.metrics_logger import MetricsLogger

Errand = Callable[[], None]


def _nothing() -> None:
    pass


class Trainer:
    """Each step takes its batch from one of the samplers, chosen at random in proportion to `weights`."""

    def __init__(self, objective: Objective, samplers: Sequence[Sampler], weights: Sequence[float], seed: int) -> None:
        reuse_freed_memory()
        self.samplers, self.seed, self.device = samplers, seed, samplers[0].device
        self.objective = objective.to(self.device).train()
        self.world, self.schedule = objective.world, objective.schedule
        self.phases = objective.phases()
        self.optimisers = [
            Adam(phase.parameters, self.schedule.lr, self.schedule.weight_decay) for phase in self.phases
        ]
        for module in objective.modules():
            if isinstance(module, BatchNorm) and self.world.size > 1:
                module.total = self.world.total
        shares = torch.tensor(weights, dtype=torch.float64).cumsum(0) / sum(weights)
        luck = keys.uniform(keys.subkey(seed, "store"), torch.arange(self.schedule.steps)).double()
        self._sources = torch.searchsorted(shares[:-1], luck, right=True)
        self._turns = torch.zeros_like(self._sources)
        for source in range(len(samplers)):
            chosen = self._sources == source
            self._turns[chosen] = torch.arange(int(chosen.sum()))

    def state(self) -> Tensors:
        """Every live tensor that a checkpoint must hold."""
        state = prefixed("objective", self.objective.state_dict())
        for phase, optimiser in zip(self.phases, self.optimisers, strict=True):
            state |= optimiser.state(f"adam.{phase.name}")
        return state

    @torch.no_grad()
    def batch(self, step: int) -> Any:
        sampler = self.samplers[int(self._sources[step])]
        draw = Draw(self.seed, step, self.schedule.batch_size, self.world, int(self._turns[step]))
        batch = self.objective.sample(sampler, draw)
        return batch if sampler.graph.device.type == self.device.type else moved(batch, self.device)

    def batches(self, first: int) -> Generator[Any, None, None]:
        """From step `first` on. Batches that cross the network or go to a GPU are drawn ahead, in a thread."""
        steps = range(first, self.schedule.steps)
        if not any(sampler.graph.remote or sampler.graph.device.type != self.device.type for sampler in self.samplers):
            yield from map(self.batch, steps)
            return
        pin = (torch.cuda.set_device, (torch.cuda.current_device(),)) if self.device.type == "cuda" else (None, ())
        with ThreadPoolExecutor(1, "prefetch", *pin) as thread:
            ahead = deque(thread.submit(self.batch, step) for step in steps[:2])
            for step in steps:
                batch = ahead.popleft().result()
                if step + 2 in steps:
                    ahead.append(thread.submit(self.batch, step + 2))
                yield batch

    def gradients(self, phase: int, batch: Any, meanwhile: Errand = _nothing) -> tuple[Tensor, list[Tensor]]:
        """The loss and the gradients of the global batch, in one all-reduce. `meanwhile` fills the wait for that."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.schedule.precision == "bf16"):
            loss = self.phases[phase].loss(batch)
        gradients = self.optimisers[phase].gradients(loss)
        if self.world.size == 1:
            return loss.detach(), gradients
        parts = [*gradients, loss.detach()]
        summed = self.world.reduce_later_(torch.cat([part.reshape(-1) for part in parts]))
        meanwhile()
        pieces = summed().split([part.numel() for part in parts])
        sums = [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]
        return sums[-1], sums[:-1]

    def step(self, step: int, batch: Any, meanwhile: Errand = _nothing) -> Tensor:
        """Update the weights, and return each phase's loss. Nothing here waits for a GPU."""
        noise = keys.subkey(self.seed, step, self.world.rank, "dropout")
        torch.default_generator.manual_seed(noise)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(noise)
        losses = []
        for phase, optimiser in enumerate(self.optimisers):
            loss, gradients = self.gradients(phase, batch, meanwhile)
            if self.schedule.clip:
                factor = (self.schedule.clip / (torch.nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
                gradients = [gradient * factor for gradient in gradients]
            optimiser.step(gradients, self.schedule.lr_factor(step))
            losses.append(loss.float())
        with torch.no_grad():
            self.objective.after_step(step)
        return torch.stack(losses)

    def run(self, folder: Location) -> None:
        """Train from the newest checkpoint in `folder` to the last step. The first worker logs and checkpoints."""
        steps = self.schedule.steps
        checkpoints = Checkpoints(folder, steps)
        first = checkpoints.restore(self.state())
        interval = min(max(1, steps // 200), 100)
        with ExitStack() as stack:
            metrics = stack.enter_context(closing(MetricsLogger(folder, first))) if self.world.rank == 0 else None
            meter = _Meter(self, metrics.lines[-1] if metrics and metrics.lines else {})
            batches, ready = stack.enter_context(closing(self.batches(first))), deque[Any]()

            def draw() -> None:
                if not ready:
                    meter.computed()
                    ready.extend(itertools.islice(batches, 1))
                    meter.sampled()

            for step in range(first, steps):
                draw()
                meter.stepped(self.step(step, ready.popleft(), draw))
                due = checkpoints.planned(step + 1)
                if due or (step + 1) % interval == 0 or (metrics and checkpoints.overdue()):
                    line = meter.line()
                    self._check_finite(line, step + 1, weights_too=due or checkpoints.overdue())
                    if metrics:
                        metrics.add(step + 1, line)
                        if due or checkpoints.overdue():
                            metrics.flush()
                            checkpoints.save(step + 1, self.state())

    def _check_finite(self, line: dict[str, float], step: int, weights_too: bool) -> None:
        weights = self.objective.parameters() if weights_too else ()
        if not all(math.isfinite(line[p.name]) for p in self.phases) or not all(w.isfinite().all() for w in weights):
            raise DistgpError(
                f"The loss or the weights stopped being finite by step {step}. The last good checkpoint is kept. "
                "Start again with --overwrite and a lower --set lr=VALUE."
            )


class _Meter:
    """Averages losses between log lines, and divides the time among `ACTIVITIES`."""

    def __init__(self, trainer: Trainer, earlier: dict[str, float]) -> None:
        self.trainer = trainer
        self.seconds = {activity: earlier.get(f"seconds_{activity}", 0.0) for activity in ACTIVITIES}
        self.losses: list[Tensor] = []
        self.marked = self.logged = time.perf_counter()
        self.counters = {"fetch": self._fetched(), "synchronise": trainer.world.seconds}

    def _fetched(self) -> float:
        return sum(sampler.fetch_seconds for sampler in self.trainer.samplers)

    def _book(self, activity: str, part: str, counter: float) -> None:
        now = time.perf_counter()
        inner = min(counter - self.counters[part], now - self.marked)  # work done ahead has cost nothing
        self.seconds[part] += inner
        self.seconds[activity] += now - self.marked - inner
        self.counters[part], self.marked = counter, now

    def sampled(self) -> None:
        self._book("sample", "fetch", self._fetched())

    def computed(self) -> None:
        self._book("compute", "synchronise", self.trainer.world.seconds)

    def stepped(self, losses: Tensor) -> None:
        self.losses.append(losses)
        self.computed()

    def line(self) -> dict[str, float]:
        trainer = self.trainer
        line = dict(
            zip((phase.name for phase in trainer.phases), torch.stack(self.losses).mean(0).tolist(), strict=True)
        )
        self.computed()  # a GPU has only now caught up
        line |= {name: float(value.detach()) for name, value in trainer.objective.logs.items()}
        line["steps_per_second"] = len(self.losses) / (self.marked - self.logged)
        self.losses, self.logged = [], self.marked
        return line | {f"seconds_{activity}": round(seconds, 4) for activity, seconds in self.seconds.items()}
