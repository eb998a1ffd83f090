"""The one table of a sweep or an experiment."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from distgp.formats.prompts import PromptsRecord
from distgp.pipeline.planner import Plan
from distgp.reporting.comparison import RESULTS, Row, aggregate_seeds, main_columns
from distgp.tuning.scores import aligned


def write_results(plan: Plan) -> None:
    """Save and print the rows of each variant's experiment, or in a sweep one row for each variant's tuning."""
    rows: list[Row] = []
    for axes, steps in plan.variants:
        outputs = {step.verb: step.out for step in steps}
        if "experiment" in outputs:
            rows += [axes | row for row in json.loads(outputs["experiment"].read())]
        elif axes and "tune" in outputs:
            summary = PromptsRecord.read(outputs["tune"]).summary
            rows.append(axes | {name: spread.mean for name, spread in summary.items()})
    if not rows:
        return
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values if value is not None}
        if len(kinds) > 1 and kinds != {int, float}:
            values = [None if value is None else str(value) for value in values]
        columns[name] = values
    with (plan.folder / RESULTS).writer() as stream:
        pq.write_table(pa.table(columns), stream)
    print(aligned(aggregate_seeds(main_columns(rows))), flush=True)
