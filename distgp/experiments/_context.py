from distgp.experiments.context import ExperimentContext as ExperimentContext
