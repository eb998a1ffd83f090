"""Meta-learn a starting point for tuning."""

from distgp.cluster.session import Session
from distgp.io.output import open_output
from distgp.log import logger
from distgp.settings import MetaSettings
from distgp.store.records import StartRecord
from distgp.tuning.meta_runner import MetaRunner
from distgp.tuning.scores import aligned, start_rows
from distgp.tuning.spec import GPU_SHARE


def run(settings: MetaSettings) -> str:
    runner = MetaRunner(settings)
    with (
        open_output(runner.target, StartRecord, runner.identity, settings.overwrite) as output,
        Session(settings, runner.large, GPU_SHARE) as session,
    ):
        graph = session.open_graph(runner.store, output.scratch)
        record = runner.run(graph, output, session.executor)
    if record.summary:
        print(aligned(start_rows(record)), flush=True)
    logger.info(f"Wrote the start {output.target}.")
    return output.target.uri
