"""Train the default tuner's meta-learner afresh, and write the weights that ship with distgp.

python jobs/meta_learner --root DATA --work runs/meta-learner --workers 2
"""

import argparse
import contextlib
import io
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import distgp
from distgp.cluster.session import Session
from distgp.formats.manifest import Level
from distgp.log import progress
from distgp.nn.model import Model
from distgp.sampling.graph import LocalGraph
from distgp.settings import StageSettings
from distgp.store.reader import Store
from distgp.tasks.items import Items
from distgp.tasks.task import Examples
from distgp.tuning.auto.episodes import Episode, draw_episode, draw_sizes, train
from distgp.tuning.auto.meta_learner import WEIGHTS, MetaLearner
from distgp.tuning.auto.tuner import Auto
from distgp.tuning.base import TunerSpec

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from board.sets import META_TRAINING, make_store
from board.tasks import stored_labels
from generated import collection, single_graph
from pieces import piece_of
from saved import SavedEpisodes

Labellings = list[tuple[float, np.ndarray]]
#: The episodes of each generated graph or piece, and of each real graph.
SMALL_EPISODES = 12
REAL_EPISODES = 48
#: The real graphs that pieces are cut from, in turn, and the number of generated graphs for each piece.
CUT = [
    *("arxiv", "Facebook", "lastfm", "Cora", "github", "PubMed", "blogcatalog3", "arxiv", "Facebook", "CiteSeer"),
    *("lastfm", "blogcatalog", "tolokers"),
]
GRAPHS_PER_PIECE = 4
#: Episodes of real graphs are drawn this many times as often as generated ones.
REAL_WEIGHT = 3
#: Of this many generated graphs, one is a collection, and one gets tasks about pairs of its nodes.
ONE_IN = 10
#: A generated graph is small, so its encoder needs fewer steps.
PRETRAINING = {"steps": 40, "lr": 0.006}
#: The share of episodes with only some of the classes, and of those in which classes are merged.
SUBSETS = 0.15
MERGES = 0.1
#: A class takes part if it has this many items among the unlabelled ones, which score the episode.
MIN_SCORED = 5
LEARNING_RATE = 7e-3
#: The trained corrections are multiplied by this. On unseen graphs it keeps most of the gains, and few of the losses.
CAUTION = 0.75


def regrouped(labels: np.ndarray, pool: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return an episode's [items] classes, with -1 for the items in none. `pool` has the positions that are scored."""
    classes = np.flatnonzero(np.bincount(labels[pool] + 1)[1:] >= MIN_SCORED)
    groups = np.arange(len(classes))
    if len(classes) > 2 and (kind := random.random()) < SUBSETS + MERGES:
        count = random.choice([2, random.integers(2, len(classes))])
        groups = random.permutation(groups)
        groups = np.where(groups < count, groups, -1 if kind < SUBSETS else random.integers(count, size=len(groups)))
    table = np.full(labels.max() + 2, -1)
    table[classes] = groups
    return table[labels]


def tuner_of(store: Path, model: Path, level: Level) -> Auto:
    tuner = TunerSpec("auto", {}, Model.load(str(model)), LocalGraph(Store.open(str(store))), level).tuner
    assert isinstance(tuner, Auto)
    return tuner


def episodes_of(tuner: Auto, labellings: Labellings, count: int, random: np.random.Generator) -> Iterator[Episode]:
    level = tuner.context.level
    representation, views = tuner.views_of(Items.none(level))
    pool = representation.pool
    items, scored = Items(level, np.arange(len(labellings[0][1]))), pool.ids
    if level == "edge":  # A pair is labelled by whether its ends have the same class, or by whether either has one.
        items = representation.sample.distinct()
        scored = pool.positions_in(items)
        ends = [(chance, labels[items.ids]) for chance, labels in labellings]
        labellings = [(chance, (both[:, 0] == both[:, 1]) * 1) for chance, both in ends]
        labellings += [(chance, (both == both[0, 0]).sum(1)) for chance, both in ends]
    chances = np.array([chance for chance, _ in labellings])
    for index in random.choice(len(labellings), count, p=chances / chances.sum()):
        labels = regrouped(labellings[index][1], scored, random)
        if labels.max() > 0:
            known = Examples(items[labels >= 0], torch.from_numpy(labels[labels >= 0]))
            sizes = draw_sizes(np.bincount(labels[labels >= 0]), random)
            yield draw_episode(known, sizes, views, pool, tuner.refines, random)


def real_labellings(store: Path) -> Labellings:
    columns = [column for _, column in stored_labels(store).items()]
    classes = [one if (one.dropna() % 1 == 0).all() else (one > one.median()) * 1 for one in columns]
    return [(1.0, one.fillna(-1).to_numpy().astype(np.int64)) for one in classes]


def real_store(given: argparse.Namespace, name: str) -> Path:
    with contextlib.redirect_stderr(io.StringIO()):
        return make_store(name, given.root, given.work / "real")


def prepare(given: argparse.Namespace, source: str) -> Path:
    """Save the episodes of a real graph, of a "piece N" of one, or of the generated graph "N", unless they exist."""
    file = given.work / f"{source}.pt"
    if file.exists():
        return file
    folder = given.work / f"graph {source}"
    random = np.random.default_rng([given.seed, *source.encode()])
    alone = {"workers": 1, "overwrite": True}
    with contextlib.redirect_stderr(io.StringIO()):
        if source in META_TRAINING:
            store = real_store(given, source)
            labellings, settings, count, is_paired = real_labellings(store), {}, REAL_EPISODES, False
        else:
            number = int(source.removeprefix("piece "))
            if source.isdigit():
                tables, labellings = (single_graph if number % ONE_IN else collection)(random)
            else:
                whole = real_store(given, CUT[number % len(CUT)])
                tables, labellings = piece_of(whole, [own for _, own in real_labellings(whole)], random)
            store = Path(distgp.shard(out=folder / "store", **tables, **alone))
            is_trained = "x" in tables["nodes"] and "graph" not in tables["nodes"]
            settings, count, is_paired = PRETRAINING if is_trained else {}, SMALL_EPISODES, number % ONE_IN == 1
        model = Path(distgp.pretrain(store, out=folder / "model", **settings, **alone))
        level: Level = "graph" if distgp.info(store)["collection"] else "edge" if is_paired else "node"
        torch.save(list(episodes_of(tuner_of(store, model, level), labellings, count, random)), folder / "episodes")
    (folder / "episodes").rename(file)
    shutil.rmtree(folder)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", type=Path, help="the public datasets; without them, it trains on generated graphs")
    parser.add_argument("--work", type=Path, required=True, help="keeps the episodes, so that a stopped run can go on")
    parser.add_argument("--graphs", type=int, default=600, help="the number of generated graphs")
    parser.add_argument("--steps", type=int, default=1800)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    given = parser.parse_args()
    given.work = given.work.resolve()
    real = [name for name in META_TRAINING if name != "arxiv" and given.root]  # Of arxiv, it takes only pieces.
    pieces = [f"piece {number}" for number in range(given.graphs // GRAPHS_PER_PIECE if given.root else 0)]
    sources = [*real, *pieces, *map(str, range(given.graphs))]
    for name in [*real, *CUT] if given.root else ():
        real_store(given, name)
    torch.manual_seed(given.seed)
    network = MetaLearner()
    with Session(StageSettings(workers=given.workers, device="cpu")) as session:
        files = []
        with progress("graphs", len(sources)) as update:
            for done, file in enumerate(session.executor.map(prepare, given, sources), 1):
                files += [file] * (1 if file.stem.isdigit() else REAL_WEIGHT)
                update(done)
        losses = train(network, SavedEpisodes(files), given.steps, LEARNING_RATE, given.seed, session.executor)
        with progress("meta", given.steps) as update:
            for step, loss in enumerate(losses, 1):
                update(step, f"loss {loss:.3f}")
    is_output = re.compile(r"per_\w+\.2\.").search
    weights = {name: tensor * (CAUTION if is_output(name) else 1) for name, tensor in network.state_dict().items()}
    safetensors.torch.save_file(weights, given.out)
    print(f"Wrote {given.out}.")


if __name__ == "__main__":
    main()
