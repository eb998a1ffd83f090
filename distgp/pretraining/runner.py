"""One run of `pretrain`, from its stores to a saved model, and the repetition of such a run on fewer rows."""

import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from distgp.errors import InputError
from distgp.executor import Executor, Rank
from distgp.formats.records import PROJECTION, ModelRecord
from distgp.hardware import multiplies_bfloat16
from distgp.io.location import Location
from distgp.io.output import Output
from distgp.io.tensors import Tensors, prefixed, under
from distgp.log import counted, log_notes, logger, progress
from distgp.nn.features import EXACT_WIDTH
from distgp.nn.layers import EncoderConfig
from distgp.nn.model import REPRESENTATION, STRUCTURE, Model
from distgp.nn.text import TEXT_WEIGHTS
from distgp.ops.derived import Keep
from distgp.pretraining import text
from distgp.pretraining.collectives import World
from distgp.pretraining.objectives import OBJECTIVES
from distgp.pretraining.objectives.base import CHANCE, Schedule
from distgp.pretraining.relational import RelationalSpec, choose_spec
from distgp.pretraining.selection import selected
from distgp.pretraining.spec import DEFAULT_FANOUT, InputConfig, PretrainSpec
from distgp.representation.saving import keep_input, saves_inputs, with_representation
from distgp.representation.structure import with_structure
from distgp.runner import FolderRunner
from distgp.sampling.graph import Graph, LocalGraph
from distgp.settings import PretrainSettings
from distgp.store.checkpoints import Checkpoints
from distgp.store.metrics import ACTIVITIES, read_metrics
from distgp.store.reader import Store

#: From this many multiply-adds in the first layer, a few minutes of one core, a run repays Ray's start-up.
LARGE_RUN = 2e12
#: With fewer items of a batch, a worker spends more time summing gradients than computing them.
MIN_ITEMS_PER_WORKER = 32
#: From this many edges, workers that share the passes over the edges gain more over threads than Ray's start-up costs.
LARGE_GRAPH = 10**8
#: One GPU is estimated to need half a minute for this many edges, or for this many steps. Only then do several gain.
LARGE_GRAPH_ON_GPUS = 5 * 10**8
LONG_RUN_ON_GPUS = 10_000
#: From this many steps of the text encoder, several CPU workers gain, as long as each has this many pairs in a step.
LONG_TEXT_RUN = 100
MIN_TEXT_PAIRS_PER_WORKER = 8

#: To tell whether a run has learned, its log is cut into this many parts, and the first is compared with the last.
PARTS = 5
#: A log with fewer lines is too short to judge.
MIN_LINES = 20
#: A loss has moved if it has changed by this share of its size, and by `STANDARD_ERRORS` standard errors.
MIN_CHANGE = 0.005
STANDARD_ERRORS = 2


class PretrainingRunner(FolderRunner[str]):
    RECORD = ModelRecord
    settings: PretrainSettings

    def __init__(self, settings: PretrainSettings) -> None:
        super().__init__(settings)
        self.stores = [Store.open(path) for path in settings.stores]
        unopened = [LocalGraph(store) for store in self.stores]
        self.spec = spec = choose_spec(settings, unopened)
        self.weights = settings.weights or []
        width = spec.svd_width(unopened) or self.stores[0].manifest.node_features.width
        rows = spec.schedule.steps * spec.schedule.batch_size * DEFAULT_FANOUT
        self._trains_long = rows * width * spec.encoder.hidden > LARGE_RUN and not isinstance(spec, RelationalSpec)
        self._edges = max(store.manifest.edges for store in self.stores)
        self.large = self._trains_long or self._edges > LARGE_GRAPH or (spec.text_steps or 0) >= LONG_TEXT_RUN
        self.on_host = spec.input.sampler == "pyg-lib"  # which samples on the CPU only
        if spec.text_steps:
            text.check_trainable(unopened)
        self.identity = self._identity(spec)
        if not isinstance(spec, RelationalSpec):
            former = PretrainSpec.of_version_1(settings, unopened)
            if self.resumes_version_1(self._identity(former)):
                self.spec = former

    def useful_workers(self, device: str) -> int:
        spec = self.spec
        batch_size = spec.schedule.batch_size
        if isinstance(spec, RelationalSpec):
            return 1  # each would make all the examples, which takes longer than the steps
        if self._edges > (LARGE_GRAPH_ON_GPUS if device == "cuda" else LARGE_GRAPH):
            return batch_size
        if device == "cpu" and (spec.text_steps or 0) >= LONG_TEXT_RUN:
            return text.PAIRS // MIN_TEXT_PAIRS_PER_WORKER
        if not (spec.schedule.steps > LONG_RUN_ON_GPUS if device == "cuda" else self._trains_long):
            return 1
        if device == "cuda" and "batch_size" not in spec.named:
            return spec.full_batches([LocalGraph(store) for store in self.stores])
        return max(1, batch_size // MIN_ITEMS_PER_WORKER)

    def _identity(self, spec: PretrainSpec) -> dict[str, Any]:
        return spec.flat() | {"stores": [store.manifest.fingerprint for store in self.stores], "weights": self.weights}

    def run(self, output: Output, executor: Executor, *graphs: Graph) -> str:
        executor.check_shared(output.scratch)
        keep = partial(keep_input, output.folder)
        model = self._initial_model(graphs, output.scratch / "initial", executor, keep)
        recorded = model.record.schedule
        self.spec = spec = self.spec.grown(recorded.get("growth", 1)).in_precision(recorded.get("precision", "fp32"))
        steps = self.spec.schedule.steps
        checkpoints = Checkpoints(output.folder, steps)
        done, _ = checkpoints.newest()
        logger.info(self._announcement(model, done, executor))
        has_edge_features = any(store.manifest.edge_features for store in self.stores)
        is_plain = model.record.layout is None
        if is_plain and any(store.manifest.is_relational for store in self.stores):
            logger.info("This encoder knows no node types, relations or times, so its model takes no timed labels.")
        if is_plain and has_edge_features and self.spec.input.edge_features and not model.record.edge_features:
            logger.info("The stores' edge features differ, so the encoder does not use them.")

        def train(rank: Rank) -> None:
            self.spec.trainer(model, graphs, World.of(rank), executor.device, self.weights, keep).run(output.folder)

        if done < steps:
            model = _with_input_structure(model, graphs, output.folder, output.scratch, executor)
            for graph in graphs if is_plain else ():  # Derive the rows once, and not in every rank.
                if saves_inputs(graph):
                    executor.passes(lambda graph: len(spec.training_rows(model, graph, keep)), graph)
                executor.once(lambda graph: len(spec.sampled_rows(model, graph, keep)), graph)
            with _showing_progress("pretrain", output.folder, steps):
                executor.run_ranks(train)
        kept, weights = selected(checkpoints.newest(quiet=True)[1], steps)
        if kept < steps:
            logger.info(
                f"Keeping step {kept:,}: later ones lose the clusters in the data. --set keep=last overrides this."
            )
        schedule = model.record.schedule | {"kept_step": kept}
        finished: dict[str, Any] = {"structure": self.spec.structure, "projection": PROJECTION, "schedule": schedule}
        if self.spec.structure is None:
            finished["input_structure"] = None
        finished["stores"] = [store.reference() for store in self.stores]
        weights |= self._text_weights(schedule.get("text_steps", 0), graphs, output.scratch / "text", executor)
        model = Model(model.record.model_copy(update=finished), model.tensors | weights)
        if self.spec.structure is None:  # an interrupted run may have asked for them
            (output.folder / STRUCTURE).delete()
        for graph in graphs:
            if is_plain or not graph.manifest.time:  # Vectors of the whole graph would mix all times.
                model = with_representation(model, graph, output.folder, output.scratch, executor)
        for store in {graph.manifest.fingerprint for graph in graphs} - model.representations.keys():
            (output.folder / REPRESENTATION / store).delete()  # It continues another store, whose arrays serve it too.
        self._save(model, output, executor)
        logger.info(f"Wrote the model {self.target}.")
        return self.target.uri

    def _text_weights(self, steps: int, graphs: Sequence[Graph], folder: Location, executor: Executor) -> Tensors:
        """Train the text encoder from its last checkpoint in `folder`, and return the weights of its trained layers."""
        if not steps:
            return {}
        checkpoints = Checkpoints(folder, steps)
        seed = self.spec.seed
        # Where the hardware lacks bfloat16, the trainer computes in float32 anyway.
        precision = self.spec.schedule.precision if "precision" in self.spec.named else "bf16"

        def train(rank: Rank) -> None:
            text.text_trainer(graphs, steps, precision, seed, World.of(rank), executor.device).run(folder)

        if (done := checkpoints.newest()[0]) < steps:
            resuming = f", resuming after step {done:,}" if done else ""
            logger.info(f"Training the text encoder on the links: {steps:,} steps{resuming}.")
            with _showing_progress("text", folder, steps):
                executor.run_ranks(train)
        return prefixed(TEXT_WEIGHTS, under("objective.encoder", checkpoints.newest(quiet=True)[1]))

    def _text_steps(self, graphs: Sequence[Graph], executor: Executor) -> int:
        """Return the user's `text_steps`, or the default. Only the default recipe's tuner reads a trained encoder."""
        spec = self.spec
        if spec.text_steps is not None:
            return spec.text_steps
        has_text = all(graph.manifest.node_features.origin == "text" for graph in graphs)
        if (
            not has_text
            or spec.method != "auto"
            or spec.is_preset
            or isinstance(spec, RelationalSpec)
            or not spec.schedule.steps
        ):
            return 0
        steps, note = executor.once(partial(text.default_steps, device=executor.device), graphs)
        log_notes(filter(None, [note]))
        return steps

    def _announcement(self, model: Model, done: int, executor: Executor) -> str:
        spec = self.spec
        if isinstance(spec, RelationalSpec):
            span = self.stores[0].manifest.time
            extent = f" on the rows up to {span.show(spec.until)}" if span else ""
            resuming = f", resuming after step {done:,}" if done else ""
            workers = counted(executor.workers, f"{executor.device} worker")
            return f"Pretraining the relational encoder{extent}: {spec.schedule.steps:,} steps on {workers}{resuming}."
        if not spec.schedule.steps and self.settings.steps is None:
            return (
                "The encoder is left untrained: on whole graphs, and on nodes without features, training it adds "
                "nothing to the default tuner. To train it for another tuner, pass --steps 300."
            )
        return (
            f"Pretraining {spec.encoder.encoder} by {spec.method}: {spec.schedule.steps:,} steps"
            f"{f' of {spec.schedule.batch_size:,} items' if model.record.schedule.get('growth', 1) > 1 else ''} on "
            f"{counted(executor.workers, f'{executor.device} worker')}, with the {model.record.schedule['sampler']} "
            f"sampler{f', resuming after step {done:,}' if done else ''}."
        )

    def _initial_model(self, graphs: Sequence[Graph], folder: Location, executor: Executor, keep: Keep) -> Model:
        """Return the model at step 0, which is saved in `folder` on the first attempt.

        A resumed run thus keeps its sampler, its batch size, its precision and its feature maps, which another machine
        could choose or round differently.
        """
        if not ModelRecord.found_in(folder):
            growth = self.spec.growth(executor.workers if executor.device == "cuda" else 1, graphs)
            spec = self.spec.grown(growth)
            is_open = self._trains_long and not (spec.is_preset or "precision" in spec.named)
            if is_open and executor.once(multiplies_bfloat16, executor.device):
                spec = spec.in_precision("bf16")
            structure = spec.input_structure(graphs)
            maps = None
            # The driver would have to fetch a sample of wider features many times over.
            is_narrow = graphs[0].manifest.node_features.width <= EXACT_WIDTH
            if len(graphs) == 1 and saves_inputs(graphs[0]) and is_narrow and not isinstance(spec, RelationalSpec):
                maps = executor.passes(lambda graph: spec.input_maps([graph], structure, keep), graphs[0])
            model = executor.once(partial(spec.untrained, structure=structure, maps=maps), graphs)
            model.record.schedule["growth"] = growth
            if text_steps := self._text_steps(graphs, executor):
                model.record.schedule["text_steps"] = text_steps
            model.save(folder).write(folder)
        model = Model.load(folder)
        reads_structure = any(model.reads_structure(store.manifest) for store in self.stores)
        if reads_structure and model.record.structure != self.spec.structure:
            raise InputError(
                f"{self.target} was begun with structure={model.record.structure}, which its encoder reads. "
                "Repeat that setting to resume it, or pass --overwrite."
            )
        # A run that recorded no sampler was begun by a release whose default was keyed.
        model.record.schedule.setdefault("sampler", "pyg-lib" if self.spec.input.sampler == "pyg-lib" else "keyed")
        return model

    def _save(self, model: Model, output: Output, executor: Executor) -> None:
        lines = read_metrics(output.folder)
        seconds = {activity: lines[-1][f"seconds_{activity}"] for activity in ACTIVITIES} if lines else {}
        history = {"workers": executor.workers, "device": executor.device, "seconds": seconds}
        output.commit(model.save(output.folder).model_copy(update=history))
        if total := sum(seconds.values()):
            shares = ", ".join(f"{activity} {spent / total:.0%}" for activity, spent in seconds.items())
            logger.info(f"Final loss {lines[-1]['loss']:.4f}, after {total:.1f} s: {shares}.")
        # An encoder that starts as the floor has a loss that begins near where it ends.
        if not self.spec.encoder.residual and (warning := stagnation_warning(lines)):
            logger.warning(warning)


@contextmanager
def _showing_progress(title: str, folder: Location, steps: int) -> Iterator[None]:
    """Drive a progress bar from metrics.jsonl, wherever the first worker runs."""
    finished = threading.Event()

    def show() -> None:
        if lines := read_metrics(folder):
            update(int(lines[-1]["step"]), f"loss {lines[-1]['loss']:.4f}")

    def follow() -> None:
        while not finished.wait(1):
            show()

    with progress(title, steps) as update:
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
        show()


def stagnation_warning(lines: Sequence[Mapping[str, float]]) -> str | None:
    """Return a warning if the lines of a run's log show that it has learned nothing, and otherwise None."""
    if len(lines) < MIN_LINES:
        return None
    size = len(lines) // PARTS
    last = [line["loss"] for line in lines[-size:]]
    final = statistics.fmean(last)
    margin = max(MIN_CHANGE * abs(final), STANDARD_ERRORS * statistics.stdev(last) / size**0.5)
    advice = "The encoder has probably learned nothing: compare with --steps 0, or try another --method or lr."
    if CHANCE in lines[-1]:
        chance = lines[-1][CHANCE]
        return (
            f"the loss ended at {final:.3f}, where guessing gives {chance:.3f}. {advice}"
            if final > chance - margin
            else None
        )
    # The first line alone counts too, because a loss may do all its falling in a few steps.
    starts = (lines[0]["loss"], statistics.fmean(line["loss"] for line in lines[:size]))
    if all(abs(start - final) < margin for start in starts):
        return f"the loss did not move: it began at {starts[0]:.3f} and ended at {final:.3f}. {advice}"
    return None


def _spec_of(record: ModelRecord, until: int | None) -> PretrainSpec:
    """Return the settings that a model was pretrained with. A model that knows time learns from rows up to `until`."""
    schedule = {name: value for name, value in record.schedule.items() if name in Schedule.model_fields}
    seed = record.schedule["seed"]
    if record.layout:
        given = record.options | schedule | {"hidden": record.width}
        return RelationalSpec.for_store(given, seed, until or 0)
    inputs = InputConfig(
        fanout=record.fanout,
        svd=record.svd or "off",
        inputs=record.inputs,
        edge_features=record.edge_features is not None,
        sampler="keyed",  # whose samples do not depend on where the graph lies
    )
    options = OBJECTIVES[record.method].Config.parse(record.options, ModelRecord.FILE)
    encoder = EncoderConfig.parse(record.encoder, ModelRecord.FILE)
    return PretrainSpec(record.method, options, Schedule.parse(schedule, ModelRecord.FILE), encoder, inputs, seed)


def _with_input_structure(
    model: Model, graphs: Sequence[Graph], folder: Location, scratch: Location, executor: Executor
) -> Model:
    """Return the model with the structure vectors that its encoder reads, which training has to wait for."""
    for graph in graphs:
        if model.reads_structure(graph.manifest):
            model = with_structure(model, graph, folder, scratch, executor)
    return model


def _trained(spec: PretrainSpec, model: Model, folder: Location, device: str, graphs: Sequence[Graph]) -> Model:
    steps = spec.schedule.steps
    if steps:
        spec.trainer(model, graphs, World(), device).run(folder)
    kept, weights = selected(Checkpoints(folder, steps).newest(quiet=True)[1], steps)
    model.record.schedule["kept_step"] = kept
    return replace(model, tensors=model.tensors | weights)


def pretrain_again(
    model: Model, graphs: Sequence[Graph], until: int | None, folder: Location, executor: Executor
) -> Model:
    """Return a model like this one that has learned from these graphs alone. One worker trains it.

    Args:
        model: The model whose settings are repeated. Its structure vectors are kept, since they go by their store.
        graphs: The graphs to learn from.
        until: For a model that knows time, the time of the latest rows to learn from.
        folder: Where checkpoints are kept, so that an interrupted run resumes.
        executor: Where the training runs.
    """
    spec = _spec_of(model.record, until)
    untrained = executor.once(partial(spec.untrained, structure=model.record.input_structure), graphs)
    history = model.record.model_dump(include={"structure", "projection"})
    history["stores"] = [graph.store.reference() for graph in graphs]
    again = Model(untrained.record.model_copy(update=history), untrained.tensors, model.structures)
    again = _with_input_structure(again, graphs, folder, folder, executor)
    return executor.once(partial(_trained, spec, again, folder, executor.device), graphs).identified()
