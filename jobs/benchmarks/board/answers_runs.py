"""Rankings, recommendations, trust and suggestions on one set, through the public API and with no settings.

Each gives one row for each task, source or draw, with `metric`, `labels` and a column for each contestant.
"""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from harness import quietly
from scipy.sparse import csr_array

import distgp
from board import answers_peers as peers
from board.peers import adjacency
from board.runs import RUN, Run
from board.sets import EDGES_ONLY

POSITIVES = (5, 20)
#: A class is ranked only if it has so many members.
MIN_MEMBERS = 40
MIN_GENES = 10
#: The diseases are divided into so many groups. Each is new in turn, with the others as its earlier tasks.
DISEASE_GROUPS = 5
LINKS = 10
#: The share of the edges that is the test where they have no time, and the most sources that are scored.
TEST_EDGES = 0.1
SOURCES = 2000
#: Labels of each of a tag's two classes.
TAG_LABELS = (10, 30)
SUGGESTED_PER_CLASS = 2
DRAWS = 10


def ones(rows: Any, columns: Any, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape).sign()


def member_table(groups: list[np.ndarray], items: int) -> csr_array:
    rows = np.arange(len(groups)).repeat(list(map(len, groups)))
    return ones(rows, np.concatenate(groups), (len(groups), items))


class AnswerRun(Run):
    def measure(self) -> pd.DataFrame:
        with quietly():
            return pd.concat(self.rows()).assign(job=self.job, data=self.name)

    @abstractmethod
    def rows(self) -> list[pd.DataFrame]: ...

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @cached_property
    def model(self) -> str:
        return distgp.pretrain(self.store, out=self.store.parent / "model", seed=self.seed, **RUN)

    @cached_property
    def ids(self) -> pd.Index:
        return self.labels.index

    @cached_property
    def tags(self) -> np.ndarray:
        """[tags, items] of 1, 0, or NaN where untried. Each class is a tag; of two classes, only the rarer one."""
        table = self.labels
        if table.shape[1] == 1:
            table = pd.get_dummies(table.label_0)
            table = table[[table.sum().idxmin()]] if table.shape[1] == 2 else table
        return self.rng.permutation(table.loc[:, table.sum() >= MIN_MEMBERS].to_numpy(np.float32).T)

    def tags_in_turn(self) -> np.ndarray:
        return self.tags[np.arange(self.tasks) % len(self.tags)]

    def tune(self, labels: pd.DataFrame, **settings: Any) -> pd.DataFrame:
        return distgp.tune(self.store, model=self.model, labels=labels, out=self.prompts, **settings, **RUN)

    @property
    def prompts(self) -> str:
        return str(self.store.parent / "prompts")

    def as_labels(self, members: csr_array) -> pd.DataFrame:
        task, item = members.nonzero()
        return pd.DataFrame({"task": task, self.ids.name: self.ids[item]})


class PositivesRun(AnswerRun):
    def rows(self) -> list[pd.DataFrame]:
        if self.name == "diseases":
            return self._diseases()
        count = 200 if self.name == "github" else 100
        rows = []
        for size in POSITIVES:
            groups = [self.rng.permutation(np.flatnonzero(tag == 1)) for tag in self.tags_in_turn()]
            known, wanted = self._divided(groups, [size] * len(groups))
            found = {"Default": self._hits(known, wanted, count), "PageRank": self._pagerank(known, wanted, count)}
            rows.append((100 * pd.DataFrame(found) / count).assign(labels=str(size), metric=f"precision@{count}"))
        return rows

    def _divided(self, groups: list[np.ndarray], sizes: list[int]) -> tuple[csr_array, csr_array]:
        known = member_table([group[:size] for group, size in zip(groups, sizes, strict=True)], len(self.ids))
        return known, member_table(groups, len(self.ids)) - known

    def _hits(self, known: csr_array, wanted: csr_array, count: int, start: str | None = None) -> np.ndarray:
        self.tune(self.as_labels(known), start=start)
        top = distgp.predict(self.prompts, top=count, workers=1)
        return ones(top.task, self.ids.get_indexer(top[self.ids.name]), wanted.shape).multiply(wanted).sum(1)

    def _pagerank(self, known: csr_array, wanted: csr_array, count: int) -> np.ndarray:
        """The best of its variants on these very tasks."""
        variants = peers.pageranks(adjacency(self.store), known)
        return max((peers.hits(scores, known, wanted, count) for scores in variants), key=np.sum)

    def _diseases(self) -> list[pd.DataFrame]:
        """Half of each one's genes are known. Earlier tasks hold only their known halves too."""
        table = pd.read_csv(self.root / "edges_only/diseases/bio-pathways-associations.csv", lineterminator="\r")
        genes = [np.unique(self.ids.get_indexer(list(map(int, cell.split(","))))) for cell in table.iloc[:, 2]]
        groups = [self.rng.permutation(group[group >= 0]) for group in genes if (group >= 0).sum() >= MIN_GENES]
        known, wanted = self._divided(groups, [len(group) // 2 for group in groups])
        alone = pd.DataFrame(
            {"Default": self._hits(known, wanted, 100), "PageRank": self._pagerank(known, wanted, 100)}
        )
        helped = alone.assign(Overlap=0.0)
        for is_new in np.arange(len(groups)) % DISEASE_GROUPS == np.arange(DISEASE_GROUPS)[:, None]:
            earlier = {"labels": self.as_labels(known[~is_new]).eval("task = task + 1000"), "method": "auto"}
            start = distgp.meta(self.store, model=self.model, out=self.store.parent / "start", **earlier, **RUN)
            new = (known[is_new], wanted[is_new])
            helped.loc[is_new, "Default"] = self._hits(*new, 100, start)
            helped.loc[is_new, "Overlap"] = peers.hits(peers.overlapping_tasks(known[~is_new], new[0]), *new, 100)
        frames = {"half": alone, "half, and earlier tasks": helped}
        return [
            (100 * frame.div(wanted.sum(1), axis=0)).assign(labels=title, metric="recall@100")
            for title, frame in frames.items()
        ]


class LinksRun(AnswerRun):
    def rows(self) -> list[pd.DataFrame]:
        edges, is_test, settings = self._edges()
        shape = (edges.src.max() + 1, edges.dst.max() + 1) if "kinds" in settings else (edges.max(axis=None) + 1,) * 2
        folder = self.work / self.job / self.name
        store = distgp.shard(edges=edges[~is_test], out=folder / "links", **settings, **RUN)
        distgp.tune(store, links=True, out=folder / "prompts", seed=self.seed, **RUN)
        known, wanted = (ones(part.src, part.dst, shape) for part in (edges[~is_test], edges[is_test]))
        if not settings:
            known, wanted = ((matrix + matrix.T).sign() for matrix in (known, wanted))
        sources = np.sort(self.rng.permutation(np.flatnonzero(wanted.sum(1) * known.sum(1)))[:SOURCES])
        top = distgp.predict(folder / "prompts", items=pd.DataFrame({"src": sources}), top=LINKS, workers=1)
        found = {"Default": ones(top.src, top.dst, shape).multiply(wanted).sum(1)[sources]}
        taken = known[sources]
        if "kinds" not in settings:
            taken = taken + ones(np.arange(len(sources)), sources, taken.shape)
        for title, scores in peers.recommenders(known, sources, not settings):
            found[title] = peers.hits(scores, taken, wanted[sources], LINKS)
        held_out = "last fifth" if self.name in ("MovieLens", "bitcoin") else "random tenth"
        return [(100 * pd.DataFrame(found) / LINKS).assign(labels=held_out, metric=f"precision@{LINKS}")]

    def _edges(self) -> tuple[pd.DataFrame, np.ndarray, dict[str, Any]]:
        """Numbered from 0; which of them are the test; and how they are sharded."""
        if self.name == "MovieLens":
            ratings = pd.read_csv(self.root / "movielens/raw/ml-latest-small/ratings.csv")
            edges = pd.DataFrame({"src": ratings.userId.factorize()[0], "dst": ratings.movieId.factorize()[0]})
            return edges, _is_last_fifth(ratings.timestamp, edges.src), {"kinds": "user,film"}
        if self.name == "bitcoin":
            file = self.root / "relational/bitcoin/soc-sign-bitcoinotc.csv.gz"
            ratings = pd.read_csv(file, names=["src", "dst", "rating", "time"])
            return ratings[["src", "dst"]], _is_last_fifth(ratings.time, ratings.src), {"directed": True}
        settings = {}
        if self.name == "acm":
            edges = pd.read_csv(self.root / "relational/acm/pa.txt", sep="\t", names=["src", "dst"])
            settings = {"kinds": "paper,author"}
        else:
            edges = pd.read_parquet(self.store / "edges", columns=["src", "dst"]).query("src < dst")
        return edges, self.rng.random(len(edges)) < TEST_EDGES, settings


def _is_last_fifth(time: pd.Series, source: pd.Series) -> np.ndarray:
    return (time.groupby(source).rank(method="first", pct=True) > 0.8).to_numpy()


class TrustRun(AnswerRun):
    """Each real tag has a twin of pure noise, with as many items. Tuning sees no test label."""

    def rows(self) -> list[pd.DataFrame]:
        real = self.tags_in_turn()
        truth = np.concatenate([real, self.rng.permuted(real, axis=1)])
        return [self._row(truth.copy(), size).assign(is_real=np.arange(len(truth)) < len(real)) for size in TAG_LABELS]

    def _row(self, truth: np.ndarray, size: int) -> pd.DataFrame:
        prevalence = np.nanmean(truth, 1)
        tables = []
        for task, of_task in enumerate(truth):
            items = np.concatenate([self.rng.choice(np.flatnonzero(of_task == y), size, replace=False) for y in (0, 1)])
            tables.append(
                pd.DataFrame({"task": task, self.ids.name: self.ids[items], "label": of_task[items].astype(int)})
            )
            of_task[items] = np.nan
        shares = pd.DataFrame({"task": range(len(truth)), "prevalence": prevalence})
        scores = self.tune(pd.concat(tables), prevalence=shares)
        answers = distgp.predict(self.prompts, label=1, workers=1)
        stated = answers.pivot(index="task", columns=self.ids.name, values="score")[self.ids].to_numpy()
        columns = {
            "reliable": scores.set_index("task").reliable,
            "Default": np.nanmean((stated - truth) ** 2, 1),
            "Constant": np.nanmean((prevalence[:, None] - truth) ** 2, 1),
        }
        return pd.DataFrame(columns).assign(labels=str(size), metric="brier")


class SuggestRun(AnswerRun):
    """First from no labels; then so many again, after random ones of every class."""

    def rows(self) -> list[pd.DataFrame]:
        truth = self.labels.label_0.dropna().astype(int)
        count = SUGGESTED_PER_CLASS * truth.nunique()
        rows = []
        for title, known in (("first", 0), ("further", SUGGESTED_PER_CLASS)):
            tasks = {}
            for draw in range(DRAWS):
                earlier = truth.groupby(truth).sample(known, random_state=self.rng)
                given = {"count": count, "seed": self.seed + draw, "workers": 1}
                if known:
                    self.tune(earlier.rename("label").reset_index())
                    given["prompts"] = self.prompts
                suggested = distgp.suggest(self.store, model=self.model, **given)[self.ids.name]
                random = truth.drop(earlier.index).sample(count, random_state=self.rng)
                tasks["Default", draw] = pd.concat([earlier, truth[suggested]])
                tasks["Random", draw] = pd.concat([earlier, random])
            rows.append(self._accuracies(tasks, truth).assign(labels=title, metric="accuracy"))
        return rows

    def _accuracies(self, tasks: dict[tuple[str, int], pd.Series], truth: pd.Series) -> pd.DataFrame:
        """On all other items, also those of classes that a task has no label of."""
        self.tune(pd.concat(dict(enumerate(tasks.values())), names=["task"]).rename("label").reset_index())
        answers = distgp.predict(self.prompts, workers=1).set_index(["task", self.ids.name]).label
        right = [(answers[n][truth.index] == truth).drop(own.index).mean() for n, own in enumerate(tasks.values())]
        return 100 * pd.Series(right, pd.MultiIndex.from_tuples(tasks)).unstack(0)


WITH_FEATURES = ["Cora", "CiteSeer", "Photo", "Facebook", "blogcatalog", "PubMed", "Computers", "flickr"]
#: Each job's run, and its sets.
JOBS: dict[str, tuple[type[AnswerRun], list[str]]] = {
    "Positives": (
        PositivesRun,
        ["diseases", "github", "lastfm", "airports", "blogcatalog3", *WITH_FEATURES, "ppi", "PubMed" + EDGES_ONLY],
    ),
    "Links": (
        LinksRun,
        ["MovieLens", "acm", "Cora", "lastfm", "Photo", "github", "bitcoin", "PubMed", "ppi", "flickr"],
    ),
    "Trust": (TrustRun, ["blogcatalog3", "lastfm", "Cora", "Tox21", "ppi", "PubMed", "Computers", "ToxCast"]),
    "Suggestions": (SuggestRun, [*WITH_FEATURES, "lastfm"]),
}
SETS = {name for _, names in JOBS.values() for name in names}
