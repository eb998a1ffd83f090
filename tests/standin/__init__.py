"""A stand-in for a CUDA GPU, for `pytest --standin`. It checks logic, and says nothing about speed.

Its tensors report the device cuda:0 and hold their values on the CPU. It refuses what CUDA refuses (rules.py), checks
the order of streams and replays graphs (streams.py), and counts operations, waits and memory (counters.py).

It knows nothing of NCCL, several GPUs, or the dtypes that a kernel lacks. It needs g++ and a CPU build of torch 2.7.
"""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo  # optimisers import it, and it must first see the functions that are replaced here

from distgp.sampling.backends import optional_import
from tests.standin import streams, tensor
from tests.standin.counters import gpu

#: Keeps the kernels registered.
_libraries = []


def _load_device_guard():
    """Autograd asks C++ for the current device and stream, which a CPU build of torch cannot answer for CUDA."""
    homes = [Path(sys.prefix), Path(torch.__file__).parent]
    flags = [flag for home in homes for flag in (f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib")]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("guard.cpp")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", source, "-o", f"{folder}/guard.so", *flags, "-lc10"]
        subprocess.run(command, check=True)
        ctypes.CDLL(f"{folder}/guard.so")


def _register_factories():
    """Calls such as `torch.zeros(device="cuda")` have no tensor of ours that could catch them."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("_to_copy", "arange", "empty", "empty_strided", "eye", "full", "linspace", "ones", "rand", "randint"):
        packet = getattr(torch.ops.aten, name)
        for operation in (getattr(packet, overload) for overload in packet.overloads()):
            arguments = {argument.name for argument in operation._schema.arguments}
            if "device" in arguments and "names" not in arguments:
                library.impl(operation, lambda *args, _op=operation, **kwargs: tensor.run(_op, args, kwargs), "CUDA")
    _libraries.append(library)


def _do_nothing(*_, **__):
    pass


def install():
    _load_device_guard()
    _register_factories()
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "stand-in",
        "is_bf16_supported": lambda **_: True,
        "mem_get_info": lambda *_: (gpu.capacity - gpu.bytes_held, gpu.capacity),
        "get_rng_state": lambda *_: None,  # random values come from the CPU's generator
        "set_sync_debug_mode": lambda mode: setattr(gpu, "refuses_waits", mode == "error"),
        "synchronize": lambda *_: streams.wait("synchronize"),
        "get_device_properties": lambda _: SimpleNamespace(total_memory=gpu.capacity),
        "Event": streams.Event,
        "Stream": streams.Stream,
        "current_stream": streams.current,
        "set_stream": streams.set_current,
        "stream": streams.using,
        "CUDAGraph": streams.Graph,
        "graph": streams.capturing,
        "is_current_stream_capturing": lambda: streams.current().graph is not None,
    }
    replacements |= dict.fromkeys(["_lazy_init", "set_device", "manual_seed", "set_rng_state"], _do_nothing)
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    optional_import("torch_sparse")  # It compiles calls of the function that is replaced next.
    torch.sparse_csr_tensor = tensor.sparse_csr_tensor
    torch.Tensor.pin_memory = tensor.pinned
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a CPU parameter cannot turn into our subclass
    torch.autograd.set_multithreading_enabled(False)  # the backward pass then sees the caller's stream
