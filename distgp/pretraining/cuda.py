"""What training does only on CUDA: sums in a fixed order, and steps that replay as one graph."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import deterministic

from distgp.errors import InputError
from distgp.sampling.batches import map_tensors, tensors_in

#: Steps that run as usual before the capture, so that the libraries have made their handles and workspaces.
WARM_UP_STEPS = 3


@contextmanager
def deterministic_sums() -> Iterator[None]:
    """CUDA otherwise adds scattered values in any order, and a resumed run would differ from an unbroken one."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS's condition for it
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


class CapturedBackward:
    """Calls `backward(batch)`, which sets the gradients and returns the loss, and later replays what it launched.

    The graph reads the tensors of the batch that it was captured on, so each later batch is copied into those.
    """

    def __init__(self, backward: Callable[[Any], Tensor]) -> None:
        self._backward = backward
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._steps = 0
        self._inputs: list[Tensor] = []

    def __call__(self, batch: Any) -> Tensor:
        self._steps += 1
        if self._steps <= WARM_UP_STEPS:
            return self._warm_up(batch)
        if self._inputs:
            self._load(batch)
        else:
            self._capture(batch)
        self._graph.replay()
        return self._loss.clone()

    def _warm_up(self, batch: Any) -> Tensor:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            loss = self._backward(batch)
        main.wait_stream(self._stream)
        return loss

    def _capture(self, batch: Any) -> None:
        batch = map_tensors(batch, lambda tensor: tensor)  # without what it has cached, which replays must redo
        self._inputs = tensors_in(batch)
        # Only this thread is bound by the capture: NCCL's watchdog goes on polling its events.
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._loss = self._backward(batch)

    def _load(self, batch: Any) -> None:
        tensors = tensors_in(batch)
        if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in self._inputs]:
            raise InputError("pretrain: cuda_graph needs batches of one shape, and this method's differ. Leave it out.")
        for captured, tensor in zip(self._inputs, tensors, strict=True):
            if tensor is not captured:  # as the graph's own arrays are
                captured.copy_(tensor)
