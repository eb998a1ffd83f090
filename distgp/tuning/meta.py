"""The two runners of `meta`. One learns from a table of earlier tasks, and the other runs MAML on episodes."""

import math
import time
from contextlib import closing
from typing import Any

import torch

from distgp.errors import DistgpError, InputError
from distgp.executor import Executor
from distgp.formats.prompts import Spread, StartRecord
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.io.tensors import Tensors, prefixed, save_tensors
from distgp.log import counted, log_notes, logger, progress
from distgp.nn import optim
from distgp.nn.model import Model
from distgp.representation import molecules
from distgp.representation.context import ModelOnGraph
from distgp.representation.structure import applied_to
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph
from distgp.settings import MetaSettings
from distgp.store.checkpoints import Checkpoints
from distgp.store.metrics import MetricsLogger
from distgp.store.reader import Store, without_edges
from distgp.tables.delimited import Hints
from distgp.tasks.episodes import Episodes, Labels, labels_of_store, labels_of_tasks, seen_items, with_derived
from distgp.tasks.table import TableTasks
from distgp.tuning.auto.adapting import WEIGHTS, learn_weights
from distgp.tuning.auto.earlier import LOW_TRUST, learn_history
from distgp.tuning.base import GPU_SHARE, TunerSpec
from distgp.tuning.maml import Maml, MamlConfig, chunked
from distgp.tuning.methods import baseline
from distgp.tuning.methods.descent import HEAD_PARAMS
from distgp.tuning.options import history_options, meta_options
from distgp.tuning.retraining import Pretraining, retrained_if_needed
from distgp.tuning.scores import aligned, start_rows
from distgp.tuning.start import SEEN, START, read_labels

#: About how long MAML takes at the least on a large graph, which sets what its comparison with the baseline may cost.
MAML_SECONDS = 300
#: The number of passes over the training tasks, unless `--steps` is given.
PASSES = 20
#: The fewest steps for prompt tokens that start at no effect. They need this long to grow, however few the tasks are.
MIN_STEPS_FROM_NEUTRAL = 100
#: The number of episodes from which a run is worth starting Ray for.
LARGE_RUN = 5000


class _StartRunner(FolderRunner[str]):
    """A run of `meta`, which reads one store and one model, and saves a start."""

    RECORD = StartRecord
    gpus = GPU_SHARE
    settings: MetaSettings
    options: dict[str, Any]

    def __init__(self, settings: MetaSettings) -> None:
        super().__init__(settings)
        self.store = Store.open(settings.store)
        self.stores = [self.store]
        self.model = Model.load_for(settings.model, self.store)
        self.model.check_plain("meta")

    def _read_labels(self) -> TableTasks:
        settings = self.settings
        reading = (settings.skip_unknown, None, settings.multi_label, Hints.of(settings, "labels"))
        table = TableTasks(settings.labels, self.store, None, *reading)
        table.refuse_times("meta")
        return table

    def _commit(self, output: Output, tensors: Tensors, seen: Tensors, **fields: Any) -> str:
        """Save the start's `tensors` and the labels that it has `seen`, print any scores, and return its path."""
        files = save_tensors(output.folder, START, tensors) | save_tensors(output.folder, SEEN, seen)
        model = self.model.record.fingerprint
        record = StartRecord(files=files, method=self.settings.method, options=self.options, model=model, **fields)
        output.commit(record)
        if record.summary:
            print(aligned(start_rows(record)), flush=True)
        logger.info(f"Wrote the start {self.target}.")
        return self.target.uri


class HistoryRunner(_StartRunner):
    """The runner of `meta --method auto`, which learns views and priors for the default tuner from earlier tasks."""

    def __init__(self, settings: MetaSettings) -> None:
        self.options = history_options(settings)
        super().__init__(settings)
        self.table = self._read_labels()
        if self.table.level == "edge":
            raise InputError("meta: auto learns from the labels of nodes or of graphs, and these are of edges.")
        self.large = molecules.is_large(self.store.manifest)
        self.schedule = {"seed": settings.seed, "steps": settings.steps, "store": self.store.manifest.fingerprint}
        self.identity = self.schedule | {"model": self.model.record.fingerprint, "labels": self.table.fingerprint}

    def run(self, output: Output, executor: Executor, graph: Graph) -> str:
        level = self.table.level
        log_notes(self.table.notes)
        tasks = self.table.without_test_rows()
        labels = sum(len(task.train.labels) for task in tasks)
        logger.info(f"Learning from {counted(labels, 'label')} of {counted(len(tasks), f'earlier {level} task')}.")
        molecules.precompute(graph, level, executor)
        model = applied_to(self.model, graph, output.scratch, executor)
        context = ModelOnGraph(model, graph, level, torch.device(executor.device), self.settings.seed)
        steps = self.settings.steps
        history = executor.once(lambda context: learn_history(context, tasks, steps), context)
        trust = round(float(history["trust"]), 2)
        if trust < LOW_TRUST:
            logger.warning(
                "the earlier labels can hardly be predicted from this store, so new tasks will give them little "
                "weight. Check that their ids are this store's."
            )
        spec = TunerSpec("auto", self.options, model, graph, level, executor.device, self.settings.seed)
        history |= prefixed(WEIGHTS, executor.once(lambda spec: learn_weights(spec, tasks), spec))
        read = read_labels(tasks, graph.graphs if level == "graph" else graph.nodes)
        schedule = self.schedule | {"tasks": len(tasks), "labels": labels, "trust": trust}
        features = self.store.manifest.node_features
        return self._commit(output, history, read, level=level, features=features, schedule=schedule)


class MamlRunner(_StartRunner):
    """The runner that learns a prompt and its head by MAML, on episodes that mix node, edge and graph tasks."""

    def __init__(self, settings: MetaSettings, pretraining: Pretraining) -> None:
        self.pretraining = pretraining
        self.options, self.config, self.episode_config = meta_options(settings)
        super().__init__(settings)
        self.table = None
        episodes = (settings.steps or 0) * self.config.episodes
        if settings.labels is not None:
            self.table = self._read_labels()
            if self.table.level == "edge":
                self.table.confine({})
                self.stores = [without_edges(self.store, self.table.hidden.edges)]
            episodes = max(episodes, PASSES * len(self.table.names))
        self.large = episodes > LARGE_RUN
        self.identity = self._identity(self.options, self.config)
        former_options, former_config, _ = meta_options(settings, as_floor=False)
        if self.resumes_version_1(self._identity(former_options, former_config)):
            self.options = former_options
            self.config = former_config

    def _schedule(self, config: MamlConfig) -> dict[str, Any]:
        source = {"seed": self.settings.seed, "store": self.store.manifest.fingerprint}
        return config.model_dump() | self.episode_config.model_dump() | source

    def _identity(self, options: dict[str, Any], config: MamlConfig) -> dict[str, Any]:
        return {
            "method": self.settings.method,
            **options,
            **self._schedule(config),
            "steps": self.settings.steps,
            "model": self.model.record.fingerprint,
            "labels": self.table.fingerprint if self.table else None,
        }

    def useful_workers(self, device: str) -> int:
        return max(super().useful_workers(device), self.config.episodes)

    def _episodes(self, graph: Graph) -> tuple[Episodes, Labels]:
        """Return the episodes, and the labels that their training tasks read."""
        config = self.episode_config
        seed = self.settings.seed
        if self.table:
            log_notes(self.table.notes)
            read = labels_of_tasks(self.table)
            labels = with_derived(graph, read, config.edge_rule, seed)
            return Episodes(labels, labels, config, seed, "--labels"), read
        read, held_out = labels_of_store(graph, config.share, seed)
        train = with_derived(graph, read, config.edge_rule, seed)
        test = with_derived(graph, held_out, config.edge_rule, seed)
        return Episodes(train, test, config, seed, str(self.store.location)), read

    def run(self, output: Output, executor: Executor, graph: Graph) -> str:
        method = self.settings.method
        episodes, read = self._episodes(graph)
        by_kind = episodes.problems["train"]
        steps = self.settings.steps
        if steps is None:
            steps = math.ceil(PASSES * episodes.count("train") / (self.config.episodes * len(by_kind)))
            if self.options.get("neutral_start"):
                steps = max(steps, MIN_STEPS_FROM_NEUTRAL)
        counts = ", ".join(f"{len(tasks):,} {kind}" for kind, tasks in by_kind.items())
        logger.info(f"Meta-learning {method}: {steps:,} steps on {counts} tasks; {episodes.count('test'):,} held out.")
        model = self.model
        if self.table:
            model = retrained_if_needed(
                model, model.description, graph, self.table, self.pretraining, output.scratch, executor
            )
        model = applied_to(model, graph, output.scratch, executor)
        spec = TunerSpec(method, self.options, model, graph, "node", executor.device, self.settings.seed)
        maml, untrained = executor.once(Maml.prepared, Maml(spec, episodes, self.config))
        learned = _train(maml, untrained, steps, executor, output.folder)
        scores = _evaluate(maml, learned, untrained, executor)
        seen = seen_items(read)
        if self.table and self.table.level != "edge":
            count = graph.graphs if self.table.level == "graph" else graph.nodes
            seen |= prefixed(self.table.level, read_labels(self.table.without_test_rows(), count))
        schedule = self._schedule(self.config) | {"steps": steps, "scored_tasks": len(scores.get("accuracy", ()))}
        summary = {name: Spread.of(values) for name, values in scores.items()}
        return self._commit(output, maml.for_tuning(learned), seen, schedule=schedule, summary=summary)


def _train(maml: Maml, untrained: Tensors, steps: int, executor: Executor, folder: Location) -> Tensors:
    """Run MAML's outer loop, and return the learned parameters.

    At each step the workers get only the parameters and the numbers of their episodes, and send back gradients.
    """
    config = maml.config
    checkpoints = Checkpoints(folder, steps)
    done, saved = checkpoints.newest()
    params = {name: saved.get(name, tensor).clone() for name, tensor in untrained.items()}
    optimisers = {}
    for name, param in params.items():
        lr = config.outer_head_lr if name in HEAD_PARAMS else config.outer_lr
        optimisers[name] = optim.adamw([param], lr, maml.spec.options["weight_decay"])
        if done:
            optim.load_optimiser_state(optimisers[name], f"adam.{name}", saved)
    if done:
        logger.info(f"Resuming after step {done:,}.")
    map_gradients = executor.mapper(Maml.gradient, maml)
    tasks = config.episodes * len(maml.episodes.problems["train"])
    with closing(MetricsLogger(folder, done)) as metrics, progress("meta", steps) as update:
        for step in range(done + 1, steps + 1):
            began = time.perf_counter()
            chunks = chunked((step - 1) * config.episodes, config.episodes)
            grads, loss = maml.total_gradient(params, chunks, map_gradients, executor.workers)
            if not all(grad.isfinite().all() for grad in grads.values()):
                raise DistgpError(f"The meta-gradient is not finite at step {step}. Lower --set inner_lr=VALUE.")
            state = dict(params)
            for name, optimiser in optimisers.items():
                params[name].grad = grads[name].contiguous()
                optimiser.step()
                state |= optim.optimiser_state(optimiser, f"adam.{name}")
            metrics.add(step, {"loss": loss / tasks, "steps_per_second": 1 / (time.perf_counter() - began)})
            if checkpoints.planned(step) or checkpoints.overdue():
                metrics.flush()
                checkpoints.save(step, state)
            update(step, f"loss {loss / tasks:.4f}")
    return params


def _evaluate(maml: Maml, learned: Tensors, untrained: Tensors, executor: Executor) -> dict[str, list[float]]:
    """Return paired scores of the learned and the random start on each held-out task, or nothing if there is none."""
    if not maml.episodes.count("test"):
        return {}
    starts = {"": learned, "_random_start": untrained}
    work = [(starts, numbers) for numbers in chunked(0, maml.config.test_episodes)]
    scores: dict[str, list[float]] = {}
    for found in executor.map(Maml.evaluate, maml, work):
        for name, values in found.items():
            scores.setdefault(name, []).extend(values)
    pairs = zip(scores["accuracy"], scores["accuracy_random_start"], strict=True)
    scores["accuracy_gain"] = [own - random for own, random in pairs]
    scores["accuracy_floor"] = executor.once(maml.baseline_accuracies, "floor")
    episodes = len(scores["accuracy"])
    if baseline.affordable_count([2] * episodes, maml.spec.graph.manifest, MAML_SECONDS) == episodes:
        scores["accuracy_baseline"] = executor.once(maml.baseline_accuracies, "baseline")
    else:
        logger.info("The baseline is left out: each task costs it a pass over this large graph.")
    return dict(sorted(scores.items()))
