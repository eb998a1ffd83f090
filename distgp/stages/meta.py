"""Meta-learn a starting point for tuning, from episodes that mix node, edge and graph tasks."""

import math
import statistics
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from distgp.config import split_options
from distgp.errors import DistgpError, InputError
from distgp.io.location import Location
from distgp.io.output import check_target, open_output
from distgp.log import logger, progress
from distgp.stages.base import GraphSettings, PathText, TableSource
from distgp.stages.tune import GPU_SHARE
from distgp.store.records import Spread, StartRecord

if TYPE_CHECKING:
    from distgp.cluster.pool import Executor
    from distgp.io.tensors import Tensors
    from distgp.store.checkpoints import Checkpoints
    from distgp.tasks.episodes import EpisodeConfig
    from distgp.tuning.maml import Maml, MamlConfig

#: Passes over the training tasks, unless `--steps` is given.
PASSES = 20
#: Episodes from which a run repays Ray's start-up.
LARGE_RUN = 5000


class Settings(GraphSettings):
    POSITIONAL: ClassVar[tuple[str, ...]] = ("store",)
    INPUTS: ClassVar[tuple[str, ...]] = ("labels",)

    store: PathText = Field(description="The store whose items are labelled.")
    model: PathText = Field(description="A pretrained model. Its encoder stays frozen.")
    out: PathText = Field(description="The start's folder. Repeating an interrupted command resumes it.")
    method: str = Field("all-in-one", description="all-in-one, gpf or gpf-plus.")
    preset: str | None = Field(None, description="paper: the settings of the method's paper.")
    labels: TableSource = Field(None, description="A table of labels, as for tune. Default: the store's labels.")
    steps: int | None = Field(None, ge=0, description="Optimiser steps. Default: 20 passes over the training tasks.")
    skip_unknown: bool = Field(False, description="Leave out rows whose ids are not in the store.")
    options: dict[str, Any] = Field(default_factory=dict)

    def resolved(self, place: str = "meta") -> "tuple[dict[str, Any], MamlConfig, EpisodeConfig]":
        """The method's options in full, and those of the optimisation and the episodes."""
        from distgp.tasks.episodes import EpisodeConfig
        from distgp.tuning.maml import MamlConfig
        from distgp.tuning.methods import TUNERS
        from distgp.tuning.methods.input_prompt import InputPrompt

        kind = TUNERS[self.method]
        if not issubclass(kind, InputPrompt):
            raise InputError(f'{place}: "method" {self.method} has no start to learn. Use all-in-one, gpf or gpf-plus.')
        rates = {"outer_lr": 0.001, "outer_head_lr": 0.001} if self.preset else {}  # every preset is the paper's
        values = {**kind.DEFAULTS, **kind.preset(self.preset, place), **rates, **self.options}
        also = type(self).model_fields.keys() - {"options"}
        own, maml, drawing = split_options(values, (kind.Config, MamlConfig, EpisodeConfig), place, also)
        options = kind.Config.parse(own, place).model_dump(mode="json")
        return options, MamlConfig.parse(maml, place), EpisodeConfig.parse(drawing, place)

    def check(self, place: str) -> None:
        self.resolved(place)


def execute(settings: Settings) -> str:
    """Meta-learn a start for `tune --start`, by MAML over the prompt and its head. Returns the start's path."""
    from distgp.cluster.placement import open_graph
    from distgp.cluster.pool import open_executor
    from distgp.io.tensors import save_tensors
    from distgp.stages.applying import adapt, load_model
    from distgp.store.checkpoints import Checkpoints
    from distgp.store.reader import Store
    from distgp.tasks.episodes import Episodes, labels_of_store, labels_of_tasks, seen_items, with_derived
    from distgp.tasks.table import TableTasks
    from distgp.tuning.maml import Maml
    from distgp.tuning.scores import aligned
    from distgp.tuning.spec import TunerSpec
    from distgp.tuning.start import SEEN, START

    store, target, seed = Store.open(settings.store), Location.of(settings.out), settings.seed
    check_target(target, StartRecord, settings.overwrite)
    model, (options, config, drawing) = load_model(settings.model, store), settings.resolved()
    table = None if settings.labels is None else TableTasks(settings.labels, store, None, settings.skip_unknown)
    schedule = {**config.model_dump(), **drawing.model_dump(), "seed": seed, "store": store.manifest.fingerprint}
    identity = {
        **{"method": settings.method, **options, **schedule, "steps": settings.steps},
        **{"model": model.record.fingerprint, "labels": table and table.fingerprint},
    }
    large = max((settings.steps or 0) * config.episodes, PASSES * len(table.names) if table else 0) > LARGE_RUN

    with ExitStack() as stack:
        output = stack.enter_context(open_output(target, StartRecord, identity, settings.overwrite))
        pool = stack.enter_context(
            open_executor(settings.workers, settings.address, large=large, device=settings.device, gpus=GPU_SHARE)
        )
        graph = stack.enter_context(open_graph(store, settings.placement, pool, output.scratch))
        given = (labels_of_tasks(table),) if table else labels_of_store(graph, drawing.share, seed)
        labels = [with_derived(graph, one, drawing.edge_rule, seed) for one in given]
        place = "--labels" if table else str(store.location)
        episodes = Episodes(labels[0], labels[-1], drawing, seed, place)
        training = episodes.contrasts["train"]
        usual = math.ceil(PASSES * episodes.count("train") / (config.episodes * len(training)))
        steps = usual if settings.steps is None else settings.steps
        counts = ", ".join(f"{len(contrasts):,} {kind}" for kind, contrasts in training.items())
        for note in table.notes if table else ():
            logger.info(note)
        logger.info(
            f"Meta-learning {settings.method}: {steps:,} steps on {counts} tasks; {episodes.count('test'):,} held out."
        )
        spec = TunerSpec(settings.method, options, adapt(model, graph, pool), graph, "node", pool.device, seed)
        maml, untrained = pool.once(Maml.prepared, Maml(spec, episodes, config))
        checkpoints = Checkpoints(output.folder, steps)
        learned = _train(maml, untrained, steps, pool, checkpoints)
        scores = _examine(maml, learned, untrained, pool)
        record = StartRecord(
            files=save_tensors(output.folder, START, maml.for_tuning(learned))
            | save_tensors(output.folder, SEEN, seen_items(given[0])),
            method=settings.method,
            options=options,
            model=model.record.fingerprint,
            schedule=schedule | {"steps": steps, "scored_tasks": len(scores.get("accuracy", ()))},
            summary={name: Spread(mean=statistics.fmean(v), std=statistics.pstdev(v)) for name, v in scores.items()},
        )
        output.commit(record)
        (target / checkpoints.folder.name).delete()
    if scores:
        print(aligned(_rows(record)), flush=True)
    logger.info(f"Wrote the start {target}.")
    return target.uri


def _train(maml: "Maml", untrained: "Tensors", steps: int, pool: "Executor", checkpoints: "Checkpoints") -> "Tensors":
    """Only the parameters travel at each step: out with the episodes' numbers, and back as gradients."""
    from distgp.nn.adam import Adam
    from distgp.store.metrics_logger import MetricsLogger
    from distgp.tuning.maml import chunked
    from distgp.tuning.methods.head import HEAD

    config, start = maml.config, {name: tensor.clone() for name, tensor in untrained.items()}
    rates = {name: config.outer_head_lr if name in HEAD else config.outer_lr for name in start}
    optimisers = {name: Adam([start[name]], rate, maml.spec.options["weight_decay"]) for name, rate in rates.items()}
    state = start | {key: t for name, adam in optimisers.items() for key, t in adam.state(f"adam.{name}").items()}
    if done := checkpoints.restore(state):
        logger.info(f"Resuming after step {done:,}.")
    gradients = pool.mapper(type(maml).gradient, maml)
    tasks = config.episodes * len(maml.episodes.contrasts["train"])
    with closing(MetricsLogger(checkpoints.folder.parent, done)) as metrics, progress("meta", steps) as update:
        for step in range(done + 1, steps + 1):
            began, chunks = time.perf_counter(), chunked((step - 1) * config.episodes, config.episodes)
            gradient, loss = maml.total_gradient(start, chunks, gradients, pool.workers)
            if not all(grad.isfinite().all() for grad in gradient.values()):
                raise DistgpError(f"The meta-gradient is not finite at step {step}. Lower --set inner_lr=VALUE.")
            for name, adam in optimisers.items():
                adam.step([gradient[name]])
            metrics.add(step, {"loss": loss / tasks, "steps_per_second": 1 / (time.perf_counter() - began)})
            if checkpoints.planned(step) or checkpoints.overdue():
                metrics.flush()
                checkpoints.save(step, state)
            update(step, f"loss {loss / tasks:.4f}")
    return start


def _examine(maml: "Maml", learned: "Tensors", untrained: "Tensors", pool: "Executor") -> dict[str, list[float]]:
    """Paired scores on the tasks that were held out, one for each task drawn; none if no task could be spared."""
    from distgp.tuning.maml import chunked

    if not maml.episodes.count("test"):
        return {}
    chunks, starts = chunked(0, maml.config.test_episodes), {"": learned, "_random_start": untrained}
    scores: dict[str, list[float]] = {}
    for found in pool.map(type(maml).examine, maml, ((starts, numbers) for numbers in chunks)):
        for name, values in found.items():
            scores.setdefault(name, []).extend(values)
    pairs = zip(scores["accuracy"], scores["accuracy_random_start"], strict=True)
    scores["accuracy_gain"] = [own - random for own, random in pairs]
    scores["accuracy_floor"] = pool.once(type(maml).floor, maml)
    return dict(sorted(scores.items()))


def _rows(record: StartRecord) -> list[list[str]]:
    from distgp.tuning.scores import shown

    summary, count = record.summary, record.schedule["scored_tasks"]
    gain = summary["accuracy_gain"]
    rows = [[f"{count:,} held-out tasks", "accuracy", "query loss"]]
    for name, suffix in (("meta-learned start", ""), ("random start", "_random_start"), ("floor", "_floor")):
        rows.append([name, *(shown(metric, summary.get(metric + suffix)) for metric in ("accuracy", "loss"))])
    error = gain.std / math.sqrt(max(1, count - 1))
    return [
        *rows,
        ["majority class", "50.0%", ""],
        ["gain over random", f"{100 * gain.mean:+.1f} points", f"(standard error {100 * error:.1f})"],
    ]
