"""Learn a start for `tune`: from earlier tasks, or by MAML."""

from functools import partial

from distgp.cluster.session import execute
from distgp.settings import MetaSettings
from distgp.stages.tune import PRETRAINING
from distgp.tuning.meta.history_runner import HistoryRunner
from distgp.tuning.meta.maml_runner import MetaRunner


def run(settings: MetaSettings) -> str:
    if settings.method == "auto":
        return execute(HistoryRunner, settings)
    return execute(partial(MetaRunner, pretraining=PRETRAINING), settings)
