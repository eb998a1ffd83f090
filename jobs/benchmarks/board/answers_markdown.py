"""The results of rankings, recommendations, trust and suggestions, as Markdown."""

from collections.abc import Iterator

import pandas as pd

from board.markdown import ASIDE_MARK, Gain, shown, table
from board.sets import is_set_aside

#: For each job: the heading of its table, that of its column `labels`, and its rivals.
TABLES = {
    "Positives": ("Rankings from positives", "Positives", ["PageRank", "Overlap"]),
    "Links": ("Recommended links", "Test edges", ["Popularity", "Similarity", "SVD", "Ridge"]),
    "Suggestions": ("Suggested labels", "Labels", ["Random"]),
}


def _cells(results: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    cells = [rows for _, rows in results.groupby(["data", "labels"], sort=False)]
    for rows in sorted(cells, key=lambda rows: is_set_aside(rows.data.iloc[0])):
        yield rows.data.iloc[0] + ASIDE_MARK * is_set_aside(rows.data.iloc[0]), rows


def _against_rivals(results: pd.DataFrame, labels: str, rivals: list[str]) -> str:
    lines = []
    gains: dict[str, list[Gain]] = {}
    for name, rows in _cells(results):
        means = rows.reindex(columns=["Default", *rivals]).mean()
        gain = Gain.of(rows, "Default", list(means[rivals].dropna().index))
        gains.setdefault(gain.labels, []).append(gain)
        scores = {column: "" if pd.isna(mean) else f"{mean:.1f}" for column, mean in means.items()}
        lines.append({"Data": name, labels: gain.labels, "Score": rows.metric.iloc[0], **scores, "Gain": shown([gain])})
    for title, of_title in gains.items():
        if len(of_title) > 1:
            lines.append(dict.fromkeys(lines[0], "") | {"Data": "Mean", labels: title, "Gain": shown(of_title)})
    return table(lines)


def _trust_row(name: str, rows: pd.DataFrame) -> dict[str, object]:
    is_real = rows.is_real.astype(bool)

    def relative(chosen: pd.DataFrame) -> str:
        return f"{chosen.Default.sum() / chosen.Constant.sum():.3f}"

    return {
        "Data": name,
        "Shots": rows.labels.iloc[0],
        "Reliable, real": f"{rows.reliable[is_real].mean():.0%}",
        "Reliable, noise": f"{rows.reliable[~is_real].mean():.0%}",
        "Brier, real": relative(rows[is_real]),
        "Brier, noise": relative(rows[~is_real]),
        "Brier, both": relative(rows),
    }


def answers_leaderboard(results: pd.DataFrame, costs: pd.DataFrame | None) -> str:
    parts = [] if costs is None else ["### Cost of top lists", table(costs.to_dict("records"))]
    for job, rows in results.groupby("job", sort=False):
        if job in TABLES:
            heading, labels, rivals = TABLES[job]
            parts += [f"### {heading}", _against_rivals(rows, labels, rivals)]
        else:
            lines = [_trust_row(*cell) for cell in [*_cells(rows), *(("All", of) for _, of in rows.groupby("labels"))]]
            parts += ["### Reliable tasks and honest probabilities", table(lines)]
    return "\n\n".join(parts)
