"""Train an encoder on one or more stores, without labels."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.io.output import check_target, open_output
from distgp.log import logger, progress
from distgp.stages.base import GraphSettings, PathText, listed
from distgp.store.metrics import ACTIVITIES, read_metrics
from distgp.store.records import ModelRecord, StoreReference

if TYPE_CHECKING:
    from distgp.pretraining.collectives import World
    from distgp.pretraining.spec import PretrainSpec
    from distgp.sampling.graph import Graph

#: Multiply-adds in the first layer from which a run repays Ray Train's start-up: a few minutes of one core.
LARGE_RUN = 2e12


class Settings(GraphSettings):
    POSITIONAL: ClassVar[tuple[str, ...]] = ("stores",)

    stores: Annotated[list[PathText], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])] = Field(
        min_length=1, description="The stores to learn from."
    )
    out: PathText = Field(description="The model's folder. Repeating an interrupted command resumes it.")
    method: str = Field(
        "auto", description="auto, graphprompt, adgcl, gft, graphcl, simgrace, dgi, graphmae or edgepred."
    )
    preset: str | None = Field(None, description="paper: the settings of the method's paper.")
    encoder: str | None = Field(None, description="gcn, sage, gin, gat or transformer. Default: the method's.")
    hidden: PositiveInt | None = Field(None, description="The width of a layer. Default: the method's.")
    fanout: Annotated[list[int] | None, BeforeValidator(listed)] = Field(
        None, description="Neighbours per hop, one entry per layer, such as 10,10; -1 takes all."
    )
    svd: Annotated[
        PositiveInt | Literal["auto", "off"] | None, BeforeValidator(lambda v: "off" if v is False else v)
    ] = Field(None, description="Project features to this width, or off. Default: 128, if they are wider.")
    batch_size: PositiveInt | None = Field(
        None, description="Root nodes, triplets or graphs per step, over all workers."
    )
    steps: int | None = Field(None, ge=0, description="Optimiser steps; 0 saves an untrained encoder.")
    weights: Annotated[list[PositiveFloat] | None, BeforeValidator(listed)] = Field(
        None, description="Each store's share of the steps, such as 2,1,1. Default: equal."
    )
    options: dict[str, Any] = Field(default_factory=dict)

    def recipe(self, place: str = "pretrain", graphs: "list[Graph] | None" = None) -> "PretrainSpec":
        from distgp.pretraining.spec import PretrainSpec

        flags = {"preset", "encoder", "hidden", "fanout", "svd", "batch_size", "steps"}
        given = self.model_dump(include=flags, exclude_none=True) | self.options
        return PretrainSpec.resolve(self.method, given, self.seed, graphs or (), place, list(type(self).model_fields))

    def check(self, place: str) -> None:
        if self.weights and len(self.weights) != len(self.stores):
            raise InputError(f"{place}: there are {len(self.stores)} stores but {len(self.weights)} weights.")
        self.recipe(place)


def execute(settings: Settings) -> str:
    """Train an encoder on one or more stores, without labels. Returns the model's path."""
    from distgp.cluster.placement import open_graph
    from distgp.cluster.pool import open_executor
    from distgp.io.tensors import under
    from distgp.nn.model import Model
    from distgp.pretraining.collectives import World
    from distgp.sampling.graph import LocalGraph
    from distgp.store.checkpoints import Checkpoints
    from distgp.store.reader import Store

    stores, target = [Store.open(path) for path in settings.stores], Location.of(settings.out)
    check_target(target, ModelRecord, settings.overwrite)
    unopened: list[Graph] = [LocalGraph(store) for store in stores]
    recipe = settings.recipe(graphs=unopened)
    width = recipe.svd_width(unopened) or stores[0].manifest.node_features.width
    steps, weights = recipe.schedule.steps, settings.weights or ()
    large = steps * recipe.schedule.batch_size * 10 * width * recipe.encoder.hidden > LARGE_RUN
    identity = recipe.flat() | {"stores": [store.manifest.fingerprint for store in stores], "weights": weights}

    with ExitStack() as stack:
        output = stack.enter_context(open_output(target, ModelRecord, identity, settings.overwrite))
        pool = stack.enter_context(
            open_executor(settings.workers, settings.address, large=large, device=settings.device)
        )
        pool.check_shared(output.scratch)
        graphs = [stack.enter_context(open_graph(store, settings.placement, pool, output.scratch)) for store in stores]
        folder, device, checkpoints = output.folder, pool.device, Checkpoints(output.folder, steps)
        # A resumed run keeps its feature maps: on another machine they could come out a rounding error apart.
        if not ModelRecord.found_in(initial := output.scratch / "initial"):
            pool.once(recipe.untrained, graphs).save(initial).write(initial)
        model = Model.load(initial)
        done = checkpoints.newest()[0]
        logger.info(
            f"Pretraining {recipe.encoder.encoder} by {recipe.method}: {steps:,} steps on {pool.workers} {device} "
            f"worker{'s' * (pool.workers > 1)}{f', resuming after step {done:,}' if done else ''}."
        )
        if (
            model.record.edge_features is None
            and recipe.feed.edge_features
            and any(s.manifest.edge_features for s in stores)
        ):
            logger.info("The stores' edge features differ, so the encoder does not use them.")

        def work(world: "World") -> None:
            recipe.trainer(model, graphs, world, device, weights).run(folder)

        if done < steps:
            with _following(folder, steps):
                if pool.on_ray:
                    from distgp.cluster.train import run_ranks

                    for graph in filter(lambda graph: graph.remote, graphs):  # else every rank would map all features
                        pool.once(lambda graph: model.sampler(graph).x.key, graph)
                    run_ranks(pool, work, output.scratch)
                else:
                    work(World())

        last = (read_metrics(folder) or [{}])[-1]
        seconds = {activity: last[f"seconds_{activity}"] for activity in ACTIVITIES} if last else {}
        used = [
            StoreReference(path=s.location.uri, fingerprint=s.manifest.fingerprint, source=s.manifest.source)
            for s in stores
        ]
        record = model.record.model_copy(
            update={"stores": used, "workers": pool.workers, "device": device, "seconds": seconds}
        )
        record = Model(record, model.tensors | under("objective", checkpoints.newest(quiet=True)[1])).save(folder)
        output.commit(record)
        (target / checkpoints.folder.name).delete()
    if total := sum(seconds.values()):
        shares = ", ".join(f"{activity} {100 * spent / total:.0f}%" for activity, spent in seconds.items())
        logger.info(f"Final loss {last['loss']:.4f}, after {total:.1f} s: {shares}.")
    logger.info(f"Wrote the model {target}.")
    return target.uri


@contextmanager
def _following(folder: Location, steps: int) -> Iterator[None]:
    """Drive a progress bar from metrics.jsonl, wherever the first worker runs."""
    finished = threading.Event()

    def show(update: Callable[..., None]) -> None:
        if lines := read_metrics(folder):
            update(int(lines[-1]["step"]), f"loss {lines[-1]['loss']:.4f}")

    def follow(update: Callable[..., None]) -> None:
        while not finished.wait(1):
            show(update)

    with progress("pretrain", steps) as update:
        thread = threading.Thread(target=follow, args=(update,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
        show(update)
