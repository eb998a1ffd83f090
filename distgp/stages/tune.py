"""Learn a prompt for each task, and score it where test labels are at hand."""

from functools import partial

from pandas import DataFrame

from distgp.cluster.session import Session
from distgp.io.output import open_output
from distgp.log import logger
from distgp.pretraining.spec import blank_model
from distgp.settings import TuneSettings
from distgp.store.records import PromptsRecord
from distgp.tuning.runner import TuningRunner
from distgp.tuning.scores import aligned, summary_rows
from distgp.tuning.spec import GPU_SHARE


def run(settings: TuneSettings) -> DataFrame:
    runner = TuningRunner(settings)
    with (
        open_output(runner.target, PromptsRecord, runner.identity, settings.overwrite) as output,
        Session(settings, runner.large, GPU_SHARE) as session,
    ):
        session.executor.check_shared(output.scratch)
        graph = session.open_graph(runner.store, output.scratch)
        record, scores = runner.run(graph, output, session.executor, partial(blank_model, seed=settings.seed))
    if record.summary:
        print(aligned(summary_rows(record.method, record.summary)), flush=True)
    logger.info(f"Wrote {record.tasks - record.failed:,} {record.level}-level prompts to {output.target}.")
    return scores.to_pandas()
