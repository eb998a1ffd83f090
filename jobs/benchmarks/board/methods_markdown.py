"""The results of the papers' methods as Markdown."""

import pandas as pd

from board.jobs import EDGE_SETS, GRAPH_SETS
from board.markdown import ASIDE_MARK, Gain, shown, table
from board.methods_jobs import METHOD_SETS
from board.sets import is_set_aside

COLLECTIONS = [*GRAPH_SETS, "BACE", "BBBP"]
#: The columns that stand before the methods', with their titles.
RIVALS = {"Default": "Default recipe", "Propagation": "Label propagation", "Floor": "Floor"}


def _signed(value: float, digits: int = 1) -> str:
    return f"{value:+.{digits}f}".replace("-", "−")


def _marked(name: str) -> str:
    return name + ASIDE_MARK * is_set_aside(name)


def _cells(results: pd.DataFrame) -> list[pd.DataFrame]:
    """The tasks of each set and number of labels: nodes before graphs, and in each the sets set aside last."""

    def order(rows: pd.DataFrame) -> tuple[bool, bool, int]:
        name = rows.data.iloc[0]
        return name in COLLECTIONS, is_set_aside(name), METHOD_SETS.index(name)

    return sorted((rows for _, rows in results.groupby(["data", "labels"], sort=False)), key=order)


def _gains(results: pd.DataFrame, rival: str) -> list[Gain]:
    return [Gain.of(rows, "Score", [rival]) for rows in _cells(results)]


def _summary_row(title: str, rival: str, results: pd.DataFrame) -> dict[str, object]:
    gains = _gains(results, rival)
    worst = min(gains, key=lambda gain: gain.mean)
    return {
        "Method": title,
        "Against": rival.lower(),
        "All sets": shown(gains),
        "Nodes": shown([gain for gain in gains if gain.data not in COLLECTIONS]),
        "Graphs": shown([gain for gain in gains if gain.data in COLLECTIONS]),
        f"Set aside{ASIDE_MARK}": shown([gain for gain in gains if is_set_aside(gain.data)]),
        "Worst row": f"{_signed(worst.mean)} ({worst.data}, {worst.labels})",
    }


def _summary(results: pd.DataFrame) -> str:
    lines = []
    for title, rows in results[results.job.isin(["methods", "presets"])].groupby("method", sort=False):
        lacks_features = rows.data.isin(EDGE_SETS)
        comparisons = [
            (f"{title}, with features", "Floor", rows[~lacks_features]),
            (f"{title}, without features", "Default", rows[lacks_features]),
            (str(title), "Untrained", rows),
        ]
        lines += [_summary_row(name, rival, chosen) for name, rival, chosen in comparisons if len(chosen)]
    for title, rows in results[results.job == "meta"].groupby("method", sort=False):
        lines.append(_summary_row(f"MAML start, {str(title).lower()}", "Cold", rows))
    return table(lines)


def _details(results: pd.DataFrame) -> str:
    lines = []
    for rows in _cells(results):
        line = {"Data": _marked(rows.data.iloc[0]), "Shots": rows.labels.iloc[0]}
        for rival, title in RIVALS.items():
            if rival in results and results[rival].notna().any():
                line[title] = f"{rows[rival].mean():.1f}" if rows[rival].notna().any() else ""
        for title, own in rows.groupby("method", sort=False):
            line[str(title)] = f"{own.Score.mean():.1f} ({own.Untrained.mean():.1f})"
        lines.append(line)
    return table(lines)


def _starts(results: pd.DataFrame) -> str:
    lines = []
    for rows in _cells(results):
        line: dict[str, object] = {"Data": _marked(rows.data.iloc[0])}
        for title, own in rows.groupby("method", sort=False):
            line[f"{title}: floor"] = f"{own.Floor.mean():.1f}"
            line[f"{title}: cold"] = f"{own.Cold.mean():.1f}"
            line[f"{title}: gain"] = shown([Gain.of(own, "Score", ["Cold"])])
        lines.append(line)
    return table(lines)


def _stopping(results: pd.DataFrame) -> str:
    """All figures are changes since step 0 of the same run."""
    lines = []
    for title, rows in results.groupby("method", sort=False):
        changes = rows[["Clusters", "Score"]] - rows.groupby("data")[["Clusters", "Score"]].transform("first")
        within_runs = pd.Series([run.Clusters.corr(run.Score) for _, run in rows.groupby("data")])
        kept = changes.Score[rows.step == rows.kept_step]
        last = changes.Score[rows.step == rows.step.max()]
        lines.append(
            {
                "Method": title,
                "Correlation in a run, median": _signed(within_runs.median(), 2),
                "Runs where positive": f"{(within_runs > 0).sum()} of {len(within_runs)}",
                "Over all runs": _signed(changes.Clusters.corr(changes.Score), 2),
                "Kept step": _signed(kept.mean()),
                "Its worst set": _signed(kept.min()),
                "Last step": _signed(last.mean()),
                "Its worst": _signed(last.min()),
                "Best step by labels": _signed(changes.Score.groupby(rows.data).max().mean()),
            }
        )
    return table(lines)


def methods_leaderboard(results: pd.DataFrame) -> str:
    sections = [
        ("Defaults of the methods", _details, results.job == "methods"),
        ("The papers' presets", _details, results.job == "presets"),
        ("From a MAML start", _starts, results.job == "meta"),
        ("Stopping without labels", _stopping, results.job == "stopping"),
    ]
    parts = [_summary(results)]
    for title, render, chosen in sections:
        if chosen.any():
            parts += [f"### {title}", render(results[chosen])]
    return "\n\n".join(parts)
