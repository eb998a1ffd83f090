"""Train an encoder on one or more stores, without labels."""

from distgp.cluster.session import execute
from distgp.pretraining.runner import PretrainingRunner
from distgp.settings import PretrainSettings


def run(settings: PretrainSettings) -> str:
    return execute(PretrainingRunner, settings)
