"""The `doctor` verb, which tries each back end on a real batch and says how to install what is missing."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distgp.nn.encoder import Encoder
from distgp.nn.layers import EncoderConfig
from distgp.sampling import keys
from distgp.sampling.backends import CsrGraphStore, has_pyg_lib
from distgp.sampling.trees import NodeSamplerInput, sample_trees
from distgp.settings import VerbSettings
from distgp.store.decode import CsrArrays
from distgp.store.feature_store import TensorFeatureStore
from distgp.store.graph_store import SamplerBackend

NO_GPU = "no NVIDIA GPU here"
#: The oldest driver that runs the newest torch, which is built for CUDA 13. Older drivers need `CUDA_12_TORCH`.
CUDA_13_DRIVER = 580
CUDA_12_TORCH = "torch==2.8.0"


class _Missing(Exception):
    pass


def has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True, check=False).stdout)


def _driver_version() -> int | None:
    if not (tool := shutil.which("nvidia-smi")):
        return None
    query = [tool, "--query-gpu=driver_version", "--format=csv,noheader"]
    major = subprocess.run(query, capture_output=True, text=True, check=False).stdout.partition(".")[0]
    return int(major) if major.isdigit() else None


def _cuda_install(pip: str) -> str:
    driver = _driver_version()
    if driver and driver < CUDA_13_DRIVER:
        return f"{pip} --force-reinstall {CUDA_12_TORCH}   # built for CUDA 12; driver {driver} cannot run CUDA 13"
    return f"{pip} --force-reinstall torch   # a CUDA build; see https://pytorch.org/get-started"


def _sample_and_step(backend: SamplerBackend, device: str = "cpu") -> None:
    """Sample trees on a small ring graph, check every sampled edge, and compute a gradient."""
    col = np.sort((np.arange(50)[:, None] + [-2, -1, 1, 2]) % 50).ravel().astype(np.int32)
    ones = np.ones(50, np.float32)
    ring = CsrGraphStore(CsrArrays(0, np.arange(0, 201, 4, dtype=np.int32), col, None, None, 4 * ones, -ones), device)
    tree = sample_trees(ring, NodeSamplerInput(torch.arange(8, device=device), [2, 2], 0, backend))
    first = tree.blocks[0]
    assert first.own is not None
    if not ring.has_edges(first.pattern.col, first.own[first.pattern.row]).all() or len(first.pattern.col) < 16:
        raise RuntimeError("it sampled wrong edges")
    with keys.seeded(0):
        encoder = Encoder(EncoderConfig(hidden=8), 4).to(device)
    encoder(tree.attach(TensorFeatureStore("", torch.ones(50, 4, device=device)))).sum().backward()


def _version(distribution: str) -> str:
    if importlib.util.find_spec(distribution.replace("-", "_")) is None:
        raise _Missing
    return importlib.metadata.version(distribution)


def _keyed_sampler() -> str:
    _sample_and_step("keyed")
    return f"torch {_version('torch')}; sampled a batch with the keyed sampler, and took a gradient"


def _pyg_lib() -> str:
    version = _version("pyg_lib")
    if not has_pyg_lib():
        raise RuntimeError("it was built for another torch")
    _sample_and_step("pyg-lib")
    return f"{version}; sampled a batch"


def _torch_sparse() -> str:
    version = _version("torch_sparse")
    importlib.import_module("torch_sparse").SparseTensor.eye(3).matmul(torch.ones(3, 1))
    return f"{version}; took a sparse product"


def _numba() -> str:
    version = _version("numba")
    importlib.import_module("distgp.sampling.numba_kernels")
    _sample_and_step("keyed")
    return f"{version}; compiled the CPU kernels"


def _cuda() -> str:
    if torch.cuda.is_available():
        _sample_and_step("keyed", "cuda")
        return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}; sampled a batch there"
    if has_nvidia_gpu():
        raise RuntimeError(f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it")
    return NO_GPU


def _native_install(conda_name: str, wheel_name: str) -> str:
    if os.path.isdir(os.path.join(sys.prefix, "conda-meta")) and not torch.version.cuda:
        return f"conda install -p {sys.prefix} -c conda-forge {conda_name}"
    accelerator = f"cu{torch.version.cuda.replace('.', '')}" if torch.version.cuda else "cpu"
    build = f"{torch.__version__.split('+')[0]}+{accelerator}"
    return f"{sys.executable} -m pip install --no-index {wheel_name} -f https://data.pyg.org/whl/torch-{build}.html"


def run(settings: VerbSettings) -> list[dict[str, Any]]:
    pip = f"{sys.executable} -m pip install"
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("torch sampler", _keyed_sampler, f"{pip} --force-reinstall torch"),
        ("pyg-lib", _pyg_lib, _native_install("pyg-lib", "pyg_lib")),
        ("torch-sparse", _torch_sparse, _native_install("pytorch_sparse", "torch_sparse")),
        ("numba", _numba, f"{pip} --upgrade numba"),
        ("cuda", _cuda, _cuda_install(pip)),
        ("ray", lambda: _version("ray"), f"{pip} ray"),
        ("text", lambda: _version("sentence-transformers"), f"{pip} sentence-transformers"),
        ("molecules", lambda: _version("rdkit"), f"{pip} rdkit"),
    ]
    results = []
    for name, check, install in checks:
        try:
            detail = check()
            result = {"status": "absent" if detail == NO_GPU else "ok", "detail": detail}
        except _Missing:
            result = {"status": "missing", "detail": "not installed", "install": install}
        except Exception as error:
            result = {"status": "broken", "detail": str(error).splitlines()[0], "install": install}
        results.append({"name": name, **result})
    return results
