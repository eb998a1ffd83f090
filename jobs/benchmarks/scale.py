"""How sharding and training scale, on a generated graph of Reddit's size and on a multiple of it.

    python jobs/benchmarks/scale.py [size] [memory] [placement] [labels] [--method NAME] [--set KEY=VALUE]

size       shards and trains at both sizes: CPU time, and the most private memory of any process
memory     private memory at the start and the end of a long run
placement  steps per CPU-second of sharded against local placement, and the bytes that a step fetches
labels     CPU time and private memory of one default task, from a thousand labels to a million

Private memory is resident memory that no file backs, so it leaves out the mapped host cache. Each measure runs in a
new process. Stores and caches go to a temporary folder, which is removed. Exits 1 if a target is missed.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import harness
import pandas as pd
import psutil
import yaml

import distgp
from distgp.allocator import reuse_freed_memory
from distgp.settings import GraphSettings
from distgp.store.reader import Store

NODES, EDGES = harness.sized((232_965, 23_213_838), (1000, 10_000))
#: Disk for each multiple of Reddit's size: the store, the scratch files of sharding, and the host cache.
DISK_BYTES = harness.sized(3e9, 1e7)
#: Shards are asked for one step, and then for 16 at a time. Each turn ends with such a window, so none spills over.
WARM_UP, TIMED = harness.sized((33, 320), (1, 5))
MEASURES = ("size", "memory", "placement", "labels")
#: For "labels": the labels that train, and their classes if those are not the graph's own. So many others are scored.
LABELLINGS = harness.sized(((1000, None), (1_000_000, None), (30_000, 10_000)), ((300, None),))
SCORED = harness.sized(10_000, 100)


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def readings(read: Callable[[psutil.Process], float], processes: list[psutil.Process]) -> list[float]:
    values = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            values.append(read(process))
    return values


def private_bytes(process: psutil.Process) -> float:
    memory = process.memory_info()
    return memory.rss - memory.shared


def cpu_seconds(everyone: bool = True) -> float:
    """Of this process, and with `everyone` of all that it has started, Ray's own among them."""
    if not everyone:
        return sum(psutil.Process().cpu_times()[:2])
    return sum(readings(lambda process: sum(process.cpu_times()[:4]), family()))


def apart(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result of a call in a new process, and the most private memory that any process had, read every 50 ms."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        call, peak = pool.submit(function, *arguments), 0.0
        for turn in itertools.count():
            if turn % 20 == 0:
                processes = family()
            peak = max(peak, *readings(private_bytes, processes))
            if wait([call], timeout=0.05).done:
                break
        return call.result(), peak


def shard(store: Path, times: int, settings: dict[str, Any]) -> float:
    dataset, before = f"synthetic:reddit,nodes={NODES * times},edges={EDGES * times}", cpu_seconds()
    distgp.shard(dataset=dataset, out=store, **{"memory": "1GB", "workers": 1, **settings})
    return cpu_seconds() - before


@contextmanager
def training(store: Path, placement: str, options: argparse.Namespace, cache: bool = True) -> Iterator[tuple]:
    """Yields the graph, and a function that takes so many more steps on one worker."""
    from distgp.cluster import sharded_graph
    from distgp.cluster.session import Session
    from distgp.io.location import Location
    from distgp.pretraining.collectives import World
    from distgp.pretraining.spec import PretrainSpec

    reuse_freed_memory()  # as the command does
    with Session(GraphSettings(workers=1, placement=placement)) as session, ExitStack() as stack:
        graph = session.open_graph(Store.open(store), Location.of(store.parent / "scratch"))
        if not cache:
            stack.callback(setattr, sharded_graph, "CACHE_SHARE", sharded_graph.CACHE_SHARE)
            sharded_graph.CACHE_SHARE = 0
        settings = {key: yaml.safe_load(value) for key, _, value in (pair.partition("=") for pair in options.set)}
        spec = PretrainSpec.resolve(options.method, settings | {"steps": options.steps + 10 * TIMED}, graphs=[graph])
        trainer = spec.trainer(spec.untrained([graph]), [graph], World())
        with closing(trainer.loader.batches(0)) as batches:
            numbered = enumerate(batches)

            def advance(count: int) -> None:
                for step, batch in itertools.islice(numbered, count):
                    trainer.step(step, batch)

            advance(WARM_UP)
            yield graph, advance


def step_seconds(stores: list[Path], placements: list[str], options: argparse.Namespace) -> list[float]:
    """CPU time per step of each store with its placement. They take turns, so that they share the machine's moods."""
    with ExitStack() as stack:
        runs = [stack.enter_context(training(*pair, options)) for pair in zip(stores, placements, strict=True)]
        seconds = [0.0] * len(runs)
        for _, (number, (graph, advance)) in itertools.product(range(5), enumerate(runs)):
            before = cpu_seconds(graph.remote)
            advance(TIMED // 5)
            seconds[number] += (cpu_seconds(graph.remote) - before) / TIMED
        return seconds


def memory_by_tenth(store: Path, options: argparse.Namespace) -> list[float]:
    """The private memory of all processes together: the highest of ten readings in each tenth of the run."""
    with training(store, options.placement, options) as (_, advance):
        totals = []
        for _ in range(100):
            advance(max(1, options.steps // 100))
            totals.append(sum(readings(private_bytes, family())))
    return [max(totals[start : start + 10]) for start in range(0, 100, 10)]


def traffic(stores: list[Path], options: argparse.Namespace) -> list[tuple[float, float]]:
    """Bytes and calls per step for each store, with the cache and then without."""
    from distgp.cluster.runtime import keep_alive

    found = []
    with keep_alive():
        for store, cache in itertools.product(stores, (True, False)):
            with training(store, "sharded", options, cache) as (graph, advance):
                received, calls = graph.shards.received, graph.shards.calls
                advance(TIMED)
                found.append(((graph.shards.received - received) / TIMED, (graph.shards.calls - calls) / TIMED))
    return found


def verdict(what: str, value: float, limit: float, at_least: bool = False) -> bool:
    met = value >= limit if at_least else value <= limit
    target = f"at {'least' if at_least else 'most'} {limit:g}"
    print(f"{what}: {value:.2f} ({target}: {'met' if met else 'MISSED'})", flush=True)
    return met


def sharded(store: Path, times: int, **settings: Any) -> tuple[float, float]:
    seconds, peak = apart(shard, store, times, settings)
    manifest, size = Store.open(store).manifest, sum(file.stat().st_size for file in store.rglob("*.parquet"))
    cut = sum(part.cut for part in manifest.parts) / manifest.edges
    print(
        f"shard {times}x, {manifest.partitioner}: {manifest.nodes:,} nodes, {manifest.edges:,} edges, "
        f"{len(manifest.parts)} parts, {cut:.0%} of edges cut, {size / 1e9:.2f} GB stored, "
        f"{manifest.decoded_bytes / 1e9:.2f} GB decoded, {seconds:.1f} CPU-s, peak {peak / 1e9:.2f} GB",
        flush=True,
    )
    return seconds, peak


def measure_size(store: Path, base: tuple[float, float], options: argparse.Namespace) -> list[bool]:
    large = store.with_name("large")
    seconds, peak = sharded(large, options.times)
    # One process trains at both sizes, so its peak is more than either would need.
    (small_step, large_step), held = apart(step_seconds, [store, large], [options.placement] * 2, options)
    print(f"train: {small_step * 1e3:.1f} and {large_step * 1e3:.1f} CPU-ms per step, peak {held / 1e9:.2f} GB")
    shutil.rmtree(large)
    again = sharded(store.with_name("again"), 1)  # a machine's speed drifts, so the small run brackets the large one
    return [
        verdict("most private memory, GB", max(base[1], peak, held) / 1e9, 1.5),
        verdict("growth of sharding time", 2 * seconds / (base[0] + again[0]), 1.2 * options.times),
        verdict("growth of time per step", large_step / small_step, 1.5),
    ]


def measure_memory(store: Path, options: argparse.Namespace) -> list[bool]:
    tenths, _ = apart(memory_by_tenth, store, options)
    print(f"private MB in each tenth of {options.steps:,} steps: {' '.join(f'{held / 1e6:.0f}' for held in tenths)}")
    return [verdict("last tenth over the second", tenths[-1] / tenths[1], 1.1)]


def measure_placement(store: Path, options: argparse.Namespace) -> list[bool]:
    placements = ["local", "sharded", "sharded-features"]
    seconds, _ = apart(step_seconds, [store] * 3, placements, options)
    for placement, spent in zip(placements, seconds, strict=True):
        print(f"{placement}: {1 / spent:.1f} steps per CPU-second")
    met = verdict("sharded over local", seconds[0] / seconds[1], 0.5, at_least=True)
    sharded(metis := store.with_name("metis"), 1, partitioner="metis", memory="8GB")
    cases = itertools.product(("stream", "metis"), ("with", "without"))
    for (partitioner, cache), (size, calls) in zip(cases, apart(traffic, [store, metis], options)[0], strict=True):
        print(f"{partitioner}, {cache} the cache: {size / 1e6:.2f} MB in {calls:.1f} calls per step")
    return [met]


def tune(store: Path, model: Path, count: int, classes: int | None) -> tuple[float, float]:
    """CPU seconds, and the accuracy."""
    labels = pd.read_parquet(store / "nodes", columns=["id", "label_0"]).set_axis(["id", "label"], axis=1)
    labels = labels.sample(count + SCORED, random_state=0, ignore_index=True)
    labels["split"] = ["test"] * SCORED + ["train"] * count
    if classes:
        labels["label"] = labels.index % classes
    before = cpu_seconds()
    scores = distgp.tune(store, model=model, labels=labels, out=store.with_name("prompts"), workers=1, overwrite=True)
    return cpu_seconds() - before, scores.accuracy[0]


def measure_labels(folder: Path) -> list[bool]:
    store, model = folder / "labelled", folder / "model"
    nodes = SCORED + max(count for count, _ in LABELLINGS)
    distgp.shard(dataset=f"synthetic:small,nodes={nodes},edges={5 * nodes}", out=store, workers=1)
    apart(partial(distgp.pretrain, store, out=model, workers=1))
    apart(tune, store, model, *LABELLINGS[0])  # fills the cache with the views
    peaks = []
    for count, classes in LABELLINGS:
        (seconds, accuracy), peak = apart(tune, store, model, count, classes)
        kind = f"{classes:,} random classes" if classes else "the graph's classes"
        print(f"{count:,} labels in {kind}: {seconds:.0f} CPU-s, peak {peak / 1e9:.2f} GB, accuracy {accuracy:.1%}")
        peaks.append(peak)
    return [verdict("most private memory, GB", max(peaks) / 1e9, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", help="default: all")
    parser.add_argument("--method", default="auto", help="the pretraining method")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a pretraining setting")
    parser.add_argument("--placement", default="local", choices=["local", "sharded", "sharded-features"])
    parser.add_argument("--times", type=int, default=10, help="the larger size, in multiples of Reddit's")
    parser.add_argument("--steps", type=int, default=harness.sized(2000, 100), help="the length of the memory run")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="where the temporary folder goes")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    options = parser.parse_args()
    measures = options.measures or MEASURES
    if unknown := set(measures) - set(MEASURES):
        parser.error(f"no measure is called {unknown.pop()}")
    needed, free = (
        DISK_BYTES * (3 + options.times * ("size" in measures) + 4 * ("labels" in measures)),
        shutil.disk_usage(options.folder).free,
    )
    if free < needed:
        parser.error(f"{options.folder} has {free / 1e9:.0f} GB free, and {needed / 1e9:.0f} GB are needed")

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.environ |= {"DISTGP_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        store = Path(folder, "reddit")
        base = sharded(store, 1)
        met = measure_size(store, base, options) if "size" in measures else []
        met += measure_memory(store, options) if "memory" in measures else []
        met += measure_placement(store, options) if "placement" in measures else []
        met += measure_labels(Path(folder)) if "labels" in measures else []
    sys.exit(0 if all(met) or options.tiny else 1)


if __name__ == "__main__":
    main()
