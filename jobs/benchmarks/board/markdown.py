"""The leaderboard's results as Markdown. Gains are paired by task, and ± is a 95% interval over tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.stats

from board.jobs import ERRORS, JOBS, SETS, WITHOUT_EARLIER, Job
from board.sets import is_set_aside

#: Follows the name of a set that no setting was chosen on.
ASIDE_MARK = " †"


@dataclass(frozen=True)
class Gain:
    """Of one row of the leaderboard."""

    data: str
    labels: str
    mean: float
    #: Half of the interval; NaN for a single task.
    margin: float

    @staticmethod
    def of(rows: pd.DataFrame, own: str, rivals: Sequence[str]) -> "Gain":
        """Over the best of the rivals. Positive is better, also for an error."""
        sign = -1 if rows.metric.iloc[0] in ERRORS else 1
        rival = (sign * rows[list(rivals)].mean()).idxmax()
        gains = sign * (rows[own] - rows[rival]).dropna()
        margin = scipy.stats.t.ppf(0.975, len(gains) - 1) * gains.sem()
        return Gain(rows.data.iloc[0], rows.labels.iloc[0], gains.mean(), margin)


def shown(gains: Sequence[Gain], digits: int = 1) -> str:
    """The mean of these rows, whose tasks are drawn independently."""
    if not gains:
        return ""
    mean = f"{np.mean([gain.mean for gain in gains]):+.{digits}f}".replace("-", "−")
    margins = [gain.margin for gain in gains if not np.isnan(gain.margin)]
    return f"{mean} ± {np.linalg.norm(margins) / len(gains):.{digits}f}" if margins else mean


def table(rows: Sequence[dict[str, object]]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _cells(results: pd.DataFrame) -> list[pd.DataFrame]:
    """The tasks of each row of the leaderboard. The sets that were set aside come last."""
    cells = [rows for _, rows in results.groupby(["job", "data", "labels"], sort=False)]
    return sorted(cells, key=lambda rows: (is_set_aside(rows.data.iloc[0]), SETS.index(rows.data.iloc[0])))


def _jobs(results: pd.DataFrame) -> Iterator[tuple[Job, pd.DataFrame]]:
    for title, job in {job.title: job for job in JOBS}.items():
        if len(rows := results[results.job == title]):
            yield job, rows


def _summary_row(title: str, against: str, results: pd.DataFrame, own: str, rivals: Sequence[str]) -> dict[str, object]:
    gains = [Gain.of(rows, own, rivals) for rows in _cells(results)]
    worst = min(gains, key=lambda gain: gain.mean)
    return {
        "Job": title,
        "Against": against,
        "All sets": shown(gains),
        f"Set aside{ASIDE_MARK}": shown([gain for gain in gains if is_set_aside(gain.data)]),
        "Worst row": f"{worst.mean:+.1f} ({worst.data}, {worst.labels})".replace("-", "−", int(worst.mean < 0)),
    }


def summary(results: pd.DataFrame) -> str:
    results = results[~results.metric.isin(ERRORS)]
    lines = []
    for job, rows in _jobs(results):
        lines.append(_summary_row(job.title, " or ".join(job.rivals).lower(), rows, "Default", job.rivals))
        if job.earlier:
            lines.append(_summary_row("The same, on unseen items", "without", rows, "Unseen", ["Unseen without"]))
            lines.append(_summary_row("The same, shuffled", "without", rows, "Shuffled", [WITHOUT_EARLIER]))
    results = results[~results.job.isin([job.title for job in JOBS if job.earlier])]
    skips_training = results.reindex(columns=["Trained"]).Trained.notna()
    if not skips_training.all():
        rows = results[~skips_training]
        lines.append(_summary_row("The encoder, where it is trained", "untrained", rows, "Default", ["Untrained"]))
    if skips_training.any():
        rows = results[skips_training]
        lines.append(_summary_row("Training it everywhere else too", "untrained", rows, "Trained", ["Untrained"]))
    return table(lines)


def _detail_row(job: Job, rows: pd.DataFrame) -> dict[str, object]:
    name, labels, metric = rows[["data", "labels", "metric"]].iloc[0]
    digits = 3 if metric in ERRORS else 1
    columns = dict.fromkeys(["Default", "Untrained", "Floor", "Baseline", *job.rivals])
    row: dict[str, object] = {
        "Data": name + ASIDE_MARK * is_set_aside(name),
        "Shots" if job.balanced else "Labels": labels,
        "Score": metric if metric == "accuracy" else metric.upper(),
        **{column: f"{rows[column].mean():.{digits}f}" for column in columns},
        "Gain": shown([Gain.of(rows, "Default", job.rivals)], digits),
    }
    if job.earlier:
        row["Gain, unseen"] = shown([Gain.of(rows, "Unseen", ["Unseen without"])])
        row["Gain, shuffled"] = shown([Gain.of(rows, "Shuffled", job.rivals)])
    return row


def leaderboard(results: pd.DataFrame, costs: pd.DataFrame | None) -> str:
    parts = [summary(results)] if not results.metric.isin(ERRORS).all() else []
    if costs is not None:
        parts += ["### Cost", table(costs.to_dict("records"))]
    for job, rows in _jobs(results):
        parts += [f"### {job.title}", table([_detail_row(job, cell) for cell in _cells(rows)])]
    return "\n\n".join(parts)
