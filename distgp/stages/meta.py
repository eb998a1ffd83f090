"""Meta-learn a starting point for tuning."""

from distgp.cluster.session import execute
from distgp.settings import MetaSettings
from distgp.tuning.meta.history_runner import HistoryRunner
from distgp.tuning.meta.maml_runner import MetaRunner


def run(settings: MetaSettings) -> str:
    return execute(HistoryRunner if settings.method == "auto" else MetaRunner, settings)
