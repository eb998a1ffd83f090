"""Train an encoder on one or more stores, without labels."""

from distgp.cluster.session import Session
from distgp.io.output import open_output
from distgp.log import logger
from distgp.pretraining.runner import PretrainingRunner
from distgp.settings import PretrainSettings
from distgp.store.records import ModelRecord


def run(settings: PretrainSettings) -> str:
    runner = PretrainingRunner(settings)
    with (
        open_output(runner.target, ModelRecord, runner.identity, settings.overwrite) as output,
        Session(settings, runner.large) as session,
    ):
        session.executor.check_shared(output.scratch)
        graphs = [session.open_graph(store, output.scratch, runner.on_host) for store in runner.stores]
        runner.run(graphs, output, session.executor, session.run_ranks)
    logger.info(f"Wrote the model {output.target}.")
    return output.target.uri
