"""The stand-in catches the mistakes that it is there for."""

import pytest
import torch

from tests.standin.counters import gpu

pytestmark = pytest.mark.standin


def on_gpu(*values):
    return torch.tensor(values).cuda()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.rand(3, device="cuda", generator=torch.Generator()),
        lambda x: x.long()[None] @ x.long()[:, None],
        lambda x: torch.histogram(x, 2),
        lambda x: x.numpy(),
    ],
)
def test_it_refuses_what_cuda_refuses(mistake):
    with pytest.raises((RuntimeError, TypeError), match="cuda"):
        mistake(on_gpu(0.0, 1.0, 2.0))


@pytest.mark.parametrize(
    ("work", "operations", "waits"),
    [
        (lambda x: (x * 2 + torch.tensor(1.0))[1:].view(-1, 1), 2, 0),
        (lambda x: torch.ones(3).pin_memory().to("cuda", non_blocking=True), 1, 0),
        (lambda x: torch.ones(3).to("cuda", non_blocking=True), 1, 1),
        (lambda x: float(x.sum()), 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: x.unique().tolist(), 2, 2),
    ],
)
def test_it_counts_operations_and_waits(work, operations, waits):
    x = on_gpu(0.0, 1.0, 2.0)
    gpu.reset()
    work(x)
    assert (gpu.operations.total(), gpu.waits.total()) == (operations, waits)


def test_it_counts_memory_and_sums_in_no_fixed_order():
    gpu.reset()
    before = gpu.bytes_held
    torch.zeros(1000, device="cuda").index_add(0, on_gpu(1, 1), on_gpu(0.5, 0.5))
    assert gpu.bytes_held == before and 8000 <= gpu.peak_bytes - before < 8100
    assert gpu.unordered_sums.total() == 1


def test_reading_another_streams_tensor_needs_a_wait():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="another stream"):
        x.sum()
    torch.cuda.current_stream().wait_stream(side)
    assert x.sum() == 3


def test_a_graph_replays_with_new_values_and_old_numbers():
    x, total, factor = on_gpu(1.0, 2.0), on_gpu(0.0, 0.0), 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        total += x * factor
    assert total.tolist() == [0, 0]
    x += 1
    graph.replay()
    graph.replay()
    assert total.tolist() == [8, 12]
    with pytest.raises(RuntimeError, match="wait"), torch.cuda.graph(graph, torch.cuda.Stream(), "thread_local"):
        x.sum().item()
