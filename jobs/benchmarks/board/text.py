"""The text leaderboard: answers from the names of classes, with and without labels, on three graphs of text."""

from pathlib import Path

import numpy as np
import pandas as pd
from harness import quietly

import distgp
from board.markdown import table
from board.runs import Run
from distgp.log import muted

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SETS = ("wikispeedia", "facebook-text", "cora-text", "facebook-alone")
#: The sets among which GFT transfers.
GFT_SETS = SETS[:3]
SHOTS = (1, 5)
TEST_ITEMS = 2000
#: A finer task is one subject's classes with at least this many articles, if there are three or more.
MIN_ARTICLES = 20
#: This copy of Cora numbers its classes. A language model matched the usual names to each class's commonest words.
CORA_NAMES = [
    *("Neural Networks", "Reinforcement Learning", "Probabilistic Methods", "Theory"),
    *("Genetic Algorithms", "Case Based", "Rule Learning"),
]
#: The labels of each question by the nodes' ids, under the name of the row that it counts for.
Questions = list[tuple[str, pd.Series]]


def _only_one(categories: pd.DataFrame, level: int) -> pd.Series:
    """The category at this level of each article that has exactly one."""
    names = categories.assign(name=categories.path.str.split(".").str[level]).dropna().groupby("id").name
    return names.first()[names.nunique() == 1]


def _wikispeedia(root: Path) -> tuple[dict, Questions]:
    folder = root / "text/wikispeedia"
    categories = pd.read_csv(folder / "categories.tsv.gz", sep="\t", comment="#", names=["id", "path"])
    categories = categories[categories.id.isin(pd.read_csv(folder / "articles.csv.gz").id)]
    questions = [("Wikispeedia, 14 subjects", _only_one(categories, 1))]
    for _, own in categories.groupby(categories.path.str.split(".").str[1]):
        finer = _only_one(own, 2)
        finer = finer[finer.map(finer.value_counts()) >= MIN_ARTICLES]
        questions += [("Wikispeedia, 9 finer tasks", finer)] * (finer.nunique() >= 3)
    return {"edges": folder / "links.tsv.gz", "nodes": folder / "articles.csv.gz", "unknown": "skip"}, questions


def _facebook(root: Path) -> tuple[dict, Questions]:
    pages = pd.read_csv(root / "csv/facebook/facebook_target.csv").set_index("id")
    edges = pd.read_csv(root / "csv/facebook/facebook_edges.csv")
    inputs = {"edges": edges, "nodes": pages.page_name.rename("text").reset_index()}
    return inputs, [("Facebook's page names", pages.page_type)]


def _facebook_alone(root: Path) -> tuple[dict, Questions]:
    """Every fifth page loses all its edges. Only those pages are tested, and only the others have labels."""
    inputs, [(_, truth)] = _facebook(root)
    edges = inputs["edges"]
    return inputs | {"edges": edges[(edges % 5 > 0).all(axis=1)]}, [("Facebook's pages without edges", truth)]


def _cora(root: Path) -> tuple[dict, Questions]:
    folder = root / "text/cora"
    numbers = pd.read_csv(folder / "group.txt", header=None, skip_blank_lines=False)[0].dropna()
    inputs = {"edges": folder / "graph.txt", "texts": folder / "data.txt"}
    return inputs, [("Cora's abstracts", numbers.astype(int).map(CORA_NAMES.__getitem__))]


def prepared(name: str, root: Path, work: Path) -> tuple[Path, Questions]:
    """The set's store, which is made only once, and its questions."""
    inputs, questions = dict(zip(SETS, (_wikispeedia, _facebook, _cora, _facebook_alone), strict=True))[name](root)
    store = work / "text" / name
    if not (store / "manifest.json").exists():
        distgp.shard(**inputs, out=store, text_model=TEXT_MODEL, workers=1)
    return store, questions


def _pretrained(stores: list[Path], out: Path, **settings: object) -> Path:
    if not (out / "model.json").exists():
        distgp.pretrain(*stores, out=out, workers=1, **settings)
    return out


def _drawn(truth: pd.Series, tested: pd.Series, shots: int, tasks: int, seed: int) -> pd.DataFrame:
    """A labels table of several tasks, each with this many training items in every class."""
    tables = []
    for task in range(tasks if shots else 1):
        rng = np.random.default_rng([seed, task])
        train = truth.groupby(truth).sample(shots, random_state=rng)
        test = tested.drop(train.index, errors="ignore").sample(frac=1, random_state=rng)[:TEST_ITEMS]
        for split, labels in {"train": train, "test": test}.items():
            tables.append(pd.DataFrame({"task": task, "id": labels.index, "label": labels.to_numpy(), "split": split}))
    return pd.concat(tables)


def _shuffled(labels: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The same tasks, each with the names of its classes in another random order."""
    codes, names = pd.factorize(labels.label)
    orders = np.random.default_rng(seed).permuted(np.tile(names, (labels.task.max() + 1, 1)), axis=1)
    return labels.assign(label=orders[labels.task, codes])


class TextRun(Run):
    def _scores(
        self, store: Path, model: Path, labels: pd.DataFrame, truth: pd.Series, **settings: object
    ) -> pd.Series:
        population = pd.DataFrame({"id": truth.index})
        if not (labels.split == "train").any():
            settings["classes"] = pd.DataFrame({"task": 0, "label": truth.unique()})
        out = self.work / "text" / f"{self.job}-{self.name}-prompts"
        settings |= {"model": model, "labels": labels, "population": population, "regression": False}
        return distgp.tune(store, out=out, overwrite=True, workers=1, **settings).filter(like="accuracy").mean() * 100

    def _names(self, store: Path, questions: Questions) -> list[dict]:
        model = _pretrained([store], store.with_suffix(".default"))
        is_trained = "text_steps" in (model / "model.json").read_text()
        frozen = _pretrained([store], store.with_suffix(".frozen"), text_steps=0) if is_trained else None
        rows = []
        for row, truth in questions:
            learned = tested = truth
            if self.name == "facebook-alone":
                learned, tested = truth[truth.index % 5 > 0], truth[truth.index % 5 == 0]
            for shots in (0, *SHOTS):
                labels = _drawn(learned, tested, shots, self.tasks, self.seed)
                scores = self._scores(store, model, labels, truth)
                found = {"Default": scores.accuracy, "Baseline": scores.baseline_accuracy}
                if frozen:
                    found["Frozen encoder"] = self._scores(store, frozen, labels, truth).accuracy
                if shots:
                    numbered = labels.assign(label=pd.factorize(labels.label)[0])
                    found["Without names"] = self._scores(store, model, numbered, truth).accuracy
                    found["Shuffled names"] = self._scores(store, model, _shuffled(labels, self.seed), truth).accuracy
                    coded = numbered.assign(label=numbered.label.map(lambda number: f"group {chr(65 + number)}"))
                    found["Meaningless names"] = self._scores(store, model, coded, truth).accuracy
                rows.append({"Questions": row, "Labels a class": shots, **found})
        return rows

    def _gft(self, store: Path, questions: Questions) -> list[dict]:
        """GFT is pretrained on the other two graphs, and answers this one's first question from its names."""
        others = [prepared(name, self.root, self.work)[0] for name in GFT_SETS if name != self.name]
        row, truth = questions[0]
        labels = _drawn(truth, truth, 0, 1, self.seed)
        found: dict = {"Unseen graph": row}
        for column, steps in {"GFT": None, "GFT, untrained": 0}.items():
            model = _pretrained(others, store.with_suffix(f".gft-{steps}"), method="gft", steps=steps, structure="off")
            scores = self._scores(store, model, labels, truth, method="gft")
            found[column] = scores.accuracy
        return [found | {"Cosine": scores.baseline_accuracy}]

    def measure(self) -> pd.DataFrame:
        with quietly(), muted():
            store, questions = prepared(self.name, self.root, self.work)
            return pd.DataFrame(self._names(store, questions) if self.job == "names" else self._gft(store, questions))


def _markdown(results: pd.DataFrame) -> str:
    cells = results.map(lambda cell: "" if pd.isna(cell) else f"{cell:.1f}" if isinstance(cell, float) else cell)
    return table(cells.to_dict("records")) if len(cells) else ""


def text_leaderboard(names: pd.DataFrame, gft: pd.DataFrame) -> str:
    means = names.groupby(["Questions", "Labels a class"], sort=False).mean().reset_index()
    return f"## Names, with and without labels\n\n{_markdown(means)}\n\n## GFT across graphs\n\n{_markdown(gft)}"
