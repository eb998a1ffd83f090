"""Turn tables, a named dataset or a Python graph into a store."""

from distgp.cluster.session import execute
from distgp.ingest.runner import AppendRunner, ShardRunner
from distgp.settings import ShardSettings


def run(settings: ShardSettings) -> str:
    return execute(AppendRunner if settings.append else ShardRunner, settings)
