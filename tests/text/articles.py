"""The sample files of docs/text.md, with each article's true topic."""

from pathlib import Path

import pandas as pd

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FOLDER = Path(__file__).parents[2] / "docs/text"
ARTICLES = pd.read_csv(FOLDER / "articles.csv")
TOPICS = ["astronomy", "cooking", "football"]
TRUTH = pd.Series(
    [TOPICS["acf".index(letter)] for letter in "cacfafaccacaacacffaffaacffacaafafcffcccffccaffca"], ARTICLES.id
)


def labels(shots, names=TOPICS):
    """A labels table in which this many articles of each topic train, and all others test."""
    split = (TRUTH.groupby(TRUTH).cumcount() < shots).map({True: "train", False: "test"})
    return pd.DataFrame({"label": TRUTH.map(dict(zip(TOPICS, names, strict=True))), "split": split}).reset_index()


def accuracy(answers):
    return (answers.label.to_numpy() == TRUTH[answers.id].to_numpy()).mean()
