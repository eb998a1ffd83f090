"""Turn tables, a named dataset or a Python graph into a store."""

from distgp.cluster.session import Session
from distgp.ingest.runner import ShardRunner
from distgp.io.output import open_output
from distgp.settings import ShardSettings
from distgp.store.manifest import Manifest


def run(settings: ShardSettings) -> str:
    runner = ShardRunner(settings)
    if not runner.source.embeds:  # only text has a use for a GPU
        settings = settings.model_copy(update={"device": "cpu"})
    with (
        open_output(runner.target, Manifest, runner.identity, settings.overwrite) as output,
        Session(settings, runner.source.large) as session,
    ):
        runner.run(output, session.executor)
    return output.target.uri
