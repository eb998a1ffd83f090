"""The default training step of GraphPrompt, GraphCL, AD-GCL and GFT, against the same step in PyG.

Both sides read the same 128 inputs for each node. On a CPU, PyG's time includes its own samplers. On a GPU its batches
are drawn beforehand, so its sampling costs nothing there. The two sides are not checked to give the same loss, because
their random choices differ.
"""

import itertools
import time
from collections.abc import Callable

import harness
import peer_methods
import pretrain
from torch import Tensor

from distgp.pretraining.collectives import World
from distgp.pretraining.spec import PretrainSpec
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store

STEPS = harness.sized(50, 1)
READY_BATCHES = 8


def their_steps(method: peer_methods.Method, draw: Callable[[], tuple[Tensor, ...]]) -> Callable[[], float]:
    def work() -> float:
        for _ in range(STEPS):
            method.step(*draw())
        return STEPS * method.BATCH

    return work


def compare(store: Store, rounds: int, device: str = "cpu", clock: Callable[[], float] = time.process_time) -> None:
    graph = LocalGraph(store, device)
    samplers = (peer_methods.Samplers if device == "cpu" else peer_methods.StandInSamplers)(LocalGraph(store))
    for peer in peer_methods.METHODS:
        spec = PretrainSpec.resolve(peer.NAME, {"steps": 10_000, "svd": peer_methods.WIDTH}, graphs=[graph])
        assert spec.schedule.batch_size == peer.BATCH and spec.encoder.residual
        trainer = spec.trainer(spec.untrained([graph]), [graph], World(), device)
        method = peer(trainer.loader.samplers[0].x.span(0, graph.nodes).clone())
        if device == "cpu":
            theirs = their_steps(method, lambda method=method: method.sample(samplers))
        else:
            ready = [[part.to(device) for part in method.sample(samplers)] for _ in range(READY_BATCHES)]
            theirs = their_steps(method, itertools.cycle(ready).__next__)
        work = {"distgp": pretrain.our_steps(trainer, STEPS), "PyG": theirs}
        rates = {name: harness.timed(steps, clock) for name, steps in work.items()}
        harness.compare(f"{peer.NAME} step on {device}", "items/s", rates, rounds)


if __name__ == "__main__":
    options = harness.arguments(__doc__)
    if options.only in "The four methods' steps":
        compare(Store.open(harness.store_of(options.work, options.dataset)), options.rounds)
