"""The one training loop, with its batches and its log. It serves every objective, on one worker or many."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import deterministic

from distgp.errors import DistgpError, InputError
from distgp.hardware import multiplies_bfloat16
from distgp.io.location import Location
from distgp.io.tensors import Tensors, prefixed, under
from distgp.nn import optim
from distgp.nn.layers import BatchNorm
from distgp.pretraining.collectives import GradientSum
from distgp.pretraining.objectives.base import Draw, Objective
from distgp.pretraining.selection import CLUSTER_ACCURACY, Selection
from distgp.sampling import keys
from distgp.sampling.batches import map_tensors, tensors_in
from distgp.sampling.sampler import Sampler
from distgp.store.checkpoints import Checkpoints
from distgp.store.metrics import ACTIVITIES, MetricsLogger

#: A run logs about `LOGGED_LINES` lines, and at least one every `MAX_LOG_INTERVAL` steps.
LOGGED_LINES, MAX_LOG_INTERVAL = 200, 100
#: A run on a GPU logs fewer, because each line makes the host wait for the GPU.
LOGGED_LINES_ON_GPU = 20

#: The steps that run as usual before a CUDA graph is captured, so that the libraries have made their workspaces.
WARM_UP_STEPS = 3

#: A GPU samples this many steps at once, or fewer if they would have more than `WINDOW_EDGES` edges.
WINDOW_STEPS = 32
WINDOW_EDGES = 1 << 22


class Loader:
    """One worker's batches. Each step draws from one sampler, chosen at random in proportion to `weights`."""

    def __init__(self, objective: Objective, samplers: Sequence[Sampler], weights: Sequence[float], seed: int) -> None:
        self.samplers = samplers
        self._objective = objective
        self._seed = seed
        bounds = torch.tensor(weights, dtype=torch.float64).cumsum(0) / sum(weights)
        noise = keys.uniform(keys.subkey(seed, "store"), torch.arange(objective.schedule.steps)).double()
        #: `_sources` holds the number of each step's sampler, and `_steps` holds each sampler's steps.
        self._sources = torch.searchsorted(bounds[:-1], noise, right=True)
        self._steps = [(self._sources == source).nonzero().flatten() for source in range(len(samplers))]

    @torch.no_grad()
    def _window(self, source: int, steps: list[int]) -> Generator[Any, None, None]:
        """Yield the batches of some consecutive steps of one sampler."""
        sampler = self.samplers[source]
        first_turn = int(torch.searchsorted(self._steps[source], steps[0]))
        objective = self._objective
        size = objective.schedule.batch_size
        draws = [Draw(self._seed, step, size, objective.world, turn) for turn, step in enumerate(steps, first_turn)]
        if sampler.is_padded:
            batches = objective.sample_steps(sampler, draws)
        else:
            batches = (objective.sample(sampler, draw) for draw in draws)
        for batch in batches:
            yield sampler.deliver(batch)

    def batch(self, step: int) -> Any:
        (batch,) = self._window(int(self._sources[step]), [step])
        return batch

    def _stream(self, source: int, steps: list[int]) -> Generator[Any, None, None]:
        sampler = self.samplers[source]
        if not sampler.is_padded:
            return sampler.graph.stream((partial(self.batch, step) for step in steps), sampler.device)
        own_roots = math.ceil(self._objective.schedule.batch_size / self._objective.world.size)
        size = max(1, min(WINDOW_STEPS, WINDOW_EDGES // (own_roots * math.prod(sampler.fanout))))
        windows = (steps[first : first + size] for first in range(0, len(steps), size))
        return (batch for window in windows for batch in self._window(source, window))

    def batches(self, first: int = 0) -> Generator[Any, None, None]:
        """Yield the batches from step `first` on. Each graph decides how far ahead its own are drawn."""
        with ExitStack() as stack:
            streams = [
                stack.enter_context(closing(self._stream(source, steps[steps >= first].tolist())))
                for source, steps in enumerate(self._steps)
            ]
            for source in self._sources[first:].tolist():
                yield next(streams[source])


class Meter:
    """Makes the lines of a run's log: the mean losses since the last line, and the time in each of `ACTIVITIES`."""

    def __init__(self, objective: Objective, samplers: Sequence[Sampler], earlier: dict[str, float]) -> None:
        """Start the clock. If the run resumes another, `earlier` is that one's last line."""
        self._objective = objective
        self._names = [phase.name for phase in objective.phases()]
        self._samplers = samplers
        self.losses: list[Tensor] = []
        self._earlier = earlier
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._began = self._logged = time.perf_counter()

    def _fetch_seconds(self) -> float:
        return sum(sampler.fetch_seconds for sampler in self._samplers)

    def timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches, and record the wait for each. Work that was done ahead counts as no time."""
        asked, fetched = time.perf_counter(), self._fetch_seconds()
        for batch in batches:
            waited = time.perf_counter() - asked
            fetching = min(self._fetch_seconds() - fetched, waited)
            self._seconds["fetch"] += fetching
            self._seconds["sample"] += waited - fetching
            yield batch
            asked, fetched = time.perf_counter(), self._fetch_seconds()

    def line(self) -> dict[str, float]:
        self._objective.world.catch_up()
        means = torch.stack(self.losses).mean(0).tolist()
        line = dict(zip(self._names, means, strict=True))
        line |= {name: float(value.detach()) for name, value in self._objective.logs.items()}
        now = time.perf_counter()
        line["steps_per_second"] = len(self.losses) / (now - self._logged)
        self.losses = []
        self._logged = now
        self._seconds["synchronise"] = self._objective.world.seconds
        self._seconds["compute"] += now - self._began - sum(self._seconds.values())
        for activity, seconds in self._seconds.items():
            line[f"seconds_{activity}"] = round(self._earlier.get(f"seconds_{activity}", 0.0) + seconds, 4)
        return line


@contextmanager
def deterministic_sums() -> Iterator[None]:
    """Make CUDA add scattered values in a fixed order, so that a resumed run equals an unbroken one."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


class CapturedBackward:
    """Replays `backward(batch)`, which sets the gradients and returns the loss, as one CUDA graph.

    The graph reads the tensors of the batch that it was captured on, so each later batch is copied into those.
    """

    def __init__(self, backward: Callable[[Any], Tensor]) -> None:
        self._backward = backward
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._steps = 0
        self._inputs: list[Tensor] = []

    def __call__(self, batch: Any) -> Tensor:
        self._steps += 1
        if self._steps <= WARM_UP_STEPS:
            return self._warm_up(batch)
        if self._inputs:
            self._load(batch)
        else:
            self._capture(batch)
        self._graph.replay()
        return self._loss.clone()

    def _warm_up(self, batch: Any) -> Tensor:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            loss = self._backward(batch)
        main.wait_stream(self._stream)
        return loss

    def _capture(self, batch: Any) -> None:
        batch = map_tensors(batch, lambda tensor: tensor)  # without what it has cached, which replays must redo
        self._inputs = tensors_in(batch)
        # Only this thread is bound by the capture: NCCL's watchdog goes on polling its events.
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._loss = self._backward(batch)

    def _load(self, batch: Any) -> None:
        tensors = tensors_in(batch)
        if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in self._inputs]:
            raise InputError("pretrain: cuda_graph needs batches of one shape, and this method's differ. Leave it out.")
        for captured, tensor in zip(self._inputs, tensors, strict=True):
            if tensor is not captured:  # the stored graph's arrays are shared by all batches
                captured.copy_(tensor)


class Trainer:
    """Trains an objective on one worker of a data-parallel group."""

    def __init__(self, objective: Objective, samplers: Sequence[Sampler], weights: Sequence[float], seed: int) -> None:
        self.seed = seed
        self.device = samplers[0].device
        self.objective = objective.to(self.device).train()
        self.world = objective.world
        self.schedule = schedule = objective.schedule
        self.loader = Loader(objective, samplers, weights, seed)
        self.phases = objective.phases()
        self.optimisers = [optim.adamw(phase.parameters, schedule.lr, schedule.weight_decay) for phase in self.phases]
        for module in objective.modules():
            if isinstance(module, BatchNorm) and self.world.size > 1:
                module.all_reduce = self.world.total
        self._captured = None
        if schedule.cuda_graph and self.device.type == "cuda":
            if len(self.phases) > 1 or len(samplers) > 1 or not (objective.FIXED_SHAPES and samplers[0].is_padded):
                raise InputError(
                    "pretrain: cuda_graph needs batches of one shape: the method auto or dgi, one store that fits the "
                    "gpu, and fan-outs up to 32. Leave it out."
                )
            self._captured = CapturedBackward(partial(self._own_backward, 0))

    def state(self) -> Tensors:
        """Return all the tensors that a checkpoint must hold."""
        state = prefixed("objective", self.objective.state_dict())
        for phase, optimiser in zip(self.phases, self.optimisers, strict=True):
            state |= optim.optimiser_state(optimiser, f"adam.{phase.name}")
        return state

    def load_state(self, state: Tensors) -> None:
        self.objective.load_state_dict(under("objective", state))
        for phase, optimiser in zip(self.phases, self.optimisers, strict=True):
            optim.load_optimiser_state(optimiser, f"adam.{phase.name}", state)

    def _loss(self, phase: int, batch: Any) -> Tensor:
        in_bfloat16 = self.schedule.precision == "bf16" and multiplies_bfloat16(self.device.type)
        with torch.autocast(self.device.type, torch.bfloat16, in_bfloat16, cache_enabled=self._captured is None):
            return self.phases[phase].loss(batch)

    def _own_backward(self, phase: int, batch: Any) -> Tensor:
        """Set the gradients of this worker's share of the loss alone, and return that share."""
        calls = self.world.calls
        loss = self._loss(phase, batch)
        if self.world.calls > calls:
            raise InputError("pretrain: cuda_graph cannot hold this loss, whose workers exchange rows. Leave it out.")
        optim.backward(self.optimisers[phase], loss)
        return loss.detach()

    def backward(self, phase: int, batch: Any) -> Callable[[], Tensor]:
        """Begin to compute a phase's gradients of the global batch.

        Returns:
            A function that waits for the gradients, and returns the global loss.
        """
        if self.world.size == 1:
            return (self._captured(batch) if self._captured else self._own_backward(phase, batch)).detach
        gradients = GradientSum(self.world, self.optimisers[phase])
        if self._captured:
            return gradients.send(self._captured(batch))
        calls = self.world.calls
        loss = self._loss(phase, batch)
        gradients.backward(loss, overlap=self.world.calls == calls)
        return gradients.send(loss)

    def _update(self, phase: int, step: int, finish_backward: Callable[[], Tensor]) -> Tensor:
        loss = finish_backward()
        if self.schedule.clip:
            torch.nn.utils.clip_grad_norm_(self.phases[phase].parameters, self.schedule.clip)
        self.optimisers[phase].param_groups[0]["lr"] = self.schedule.lr * self.schedule.lr_factor(step)
        self.optimisers[phase].step()
        return loss.float()

    def step(self, step: int, batch: Any, while_waiting: Callable[[], None] = lambda: None) -> Tensor:
        """Update the weights, and return each phase's loss. Nothing here waits for a GPU.

        `while_waiting` runs while the last gradients travel, and while another thread may have the global generator.
        """
        key = keys.subkey(self.seed, step, self.world.rank, "dropout")
        last = len(self.phases) - 1
        with keys.seeded(key, self.device):
            losses = [self._update(phase, step, self.backward(phase, batch)) for phase in range(last)]
            finish_backward = self.backward(last, batch)
        if self.world.size > 1:
            while_waiting()
        losses.append(self._update(last, step, finish_backward))
        with torch.no_grad(), keys.seeded(keys.subkey(key, "after"), self.device):
            self.objective.after_step(step)
        return torch.stack(losses)

    def run(self, folder: Location) -> None:
        """Train from the newest checkpoint in `folder` to the last step.

        The first worker logs and checkpoints, and makes the `Selection`.
        """
        steps = self.schedule.steps
        checkpoints = Checkpoints(folder, steps)
        first, saved = checkpoints.newest(quiet=True)
        selects = self.schedule.keep == "best" and self.world.rank == 0
        selection = Selection(self.objective, self.loader.samplers) if selects else None
        if first:
            self.load_state(saved)
        if first and selection:
            selection.state = under("selection", saved)
        lines = LOGGED_LINES_ON_GPU if self.device.type == "cuda" else LOGGED_LINES
        interval = min(max(1, steps // lines), MAX_LOG_INTERVAL)
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(deterministic_sums())
            metrics = stack.enter_context(closing(MetricsLogger(folder, first))) if self.world.rank == 0 else None
            earlier = metrics.lines[-1] if metrics and metrics.lines else {}
            meter = Meter(self.objective, self.loader.samplers, earlier)
            batches = meter.timed(stack.enter_context(closing(self.loader.batches(first))))
            ready: list[Any] = []
            for step in range(first, steps):
                batch = ready.pop() if ready else next(batches)
                meter.losses.append(self.step(step, batch, lambda: ready.extend(itertools.islice(batches, 1))))
                done = step + 1
                saving = checkpoints.planned(done) or (metrics is not None and checkpoints.overdue())
                checking = selection is not None and done in selection.steps
                if saving or checking or done % interval == 0:
                    line = meter.line()
                    self._check_finite(line, done, weights_too=saving)
                    if selection and checking:
                        line[CLUSTER_ACCURACY] = selection.check(done)
                    if metrics:
                        metrics.add(done, line)
                    if metrics and saving:
                        metrics.flush()
                        chosen = prefixed("selection", selection.state) if selection else {}
                        checkpoints.save(done, self.state() | chosen)

    def _check_finite(self, line: dict[str, float], step: int, weights_too: bool) -> None:
        finite = all(math.isfinite(line[phase.name]) for phase in self.phases)
        if weights_too:
            finite = finite and all(weight.isfinite().all() for weight in self.objective.parameters())
        if not finite:
            raise DistgpError(
                f"The loss or the weights stopped being finite by step {step}. The last good checkpoint is kept. "
                "Start again with --overwrite and a lower --set lr=VALUE."
            )
