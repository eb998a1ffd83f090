"""Meta-learn a starting point for tuning."""

from distgp.cluster.session import execute
from distgp.settings import MetaSettings
from distgp.tuning.meta_runner import MetaRunner


def run(settings: MetaSettings) -> str:
    return execute(MetaRunner, settings)
