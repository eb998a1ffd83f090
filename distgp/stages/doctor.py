"""Try each back end on a real batch, and say how to get what is missing."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from distgp.errors import DistgpError
from distgp.stages.base import VerbSettings

NO_GPU = "no NVIDIA GPU here"


class Settings(VerbSettings):
    pass


class _Missing(Exception):
    pass


def has_nvidia_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True, check=False).stdout)


def _sample_and_step(keyed: bool, device: str) -> None:
    """Sample trees on a ring in which each node has four neighbours, check every edge, and take a gradient."""
    import numpy as np
    import torch

    from distgp.nn.config import EncoderConfig
    from distgp.nn.encoder import Encoder
    from distgp.sampling.topology import CsrGraphStore
    from distgp.sampling.trees import sample_tree
    from distgp.store.decode import CsrArrays
    from distgp.store.feature_store import TensorFeatureStore

    col = np.sort((np.arange(50)[:, None] + [-2, -1, 1, 2]) % 50).ravel().astype(np.int32)
    full = np.ones(50, np.float32)
    ring = CsrGraphStore(CsrArrays(0, np.arange(0, 201, 4, dtype=np.int32), col, None, None, 4 * full, -full), device)
    tree = sample_tree(ring, torch.arange(8, device=device), [2, 2], 0, keyed=keyed)
    first = tree.blocks[0]
    assert first.own is not None
    if not ring.has_edges(first.pattern.col, first.own[first.pattern.row]).all() or len(first.pattern.col) < 16:
        raise RuntimeError("it sampled wrong edges")
    output = Encoder(EncoderConfig(hidden=8), 4).to(device)(
        tree.attach(TensorFeatureStore("", torch.ones(50, 4, device=device)))
    )
    output.sum().backward()


def _version(distribution: str, module: str) -> str:
    if importlib.util.find_spec(module) is None:
        raise _Missing
    return importlib.metadata.version(distribution)


def _torch_sampler() -> str:
    _sample_and_step(keyed=True, device="cpu")
    return f"torch {_version('torch', 'torch')}; sampled a batch and took a gradient"


def _pyg_lib() -> str:
    from distgp.sampling.backends import has_pyg_lib

    version = _version("pyg_lib", "pyg_lib")
    if not has_pyg_lib():
        raise RuntimeError("it was built for another torch")
    _sample_and_step(keyed=False, device="cpu")
    return f"{version}; sampled a batch"


def _torch_sparse() -> str:
    import torch

    version = _version("torch_sparse", "torch_sparse")
    importlib.import_module("torch_sparse").SparseTensor.eye(3).matmul(torch.ones(3, 1))
    return f"{version}; only the PyG side of the benchmarks uses it"


def _numba() -> str:
    version = _version("numba", "numba")
    importlib.import_module("distgp.sampling.kernels")
    _sample_and_step(keyed=True, device="cpu")
    return f"{version}; compiled the CPU kernels"


def _cuda() -> str:
    import torch

    if torch.cuda.is_available():
        _sample_and_step(keyed=True, device="cuda")
        return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}; sampled a batch there"
    if has_nvidia_gpu():
        raise RuntimeError(f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it")
    return NO_GPU


def execute(settings: Settings) -> list[dict[str, Any]]:
    """Check which back ends work, by really sampling a batch. Returns one dictionary for each."""
    import torch

    pip = f"{sys.executable} -m pip install"
    accelerator = f"cu{torch.version.cuda.replace('.', '')}" if torch.version.cuda else "cpu"
    build = f"{torch.__version__.split('+')[0]}+{accelerator}"

    def native(conda: str, wheel: str) -> str:
        if os.path.isdir(os.path.join(sys.prefix, "conda-meta")) and not torch.version.cuda:
            return f"conda install -p {sys.prefix} -c conda-forge {conda}"
        return f"{pip} --no-index {wheel} -f https://data.pyg.org/whl/torch-{build}.html"

    checks: list[tuple[str, Callable[[], str], str]] = [
        ("torch sampler", _torch_sampler, f"{pip} --force-reinstall torch"),
        ("pyg-lib", _pyg_lib, native("pyg-lib", "pyg_lib")),
        ("torch-sparse", _torch_sparse, native("pytorch_sparse", "torch_sparse")),
        ("numba", _numba, f"{pip} --upgrade numba"),
        ("cuda", _cuda, f"{pip} --force-reinstall torch   # a CUDA build; see https://pytorch.org/get-started"),
        ("ray", lambda: _version("ray", "ray"), f"{pip} 'ray[train]'"),
        ("text", lambda: _version("sentence-transformers", "sentence_transformers"), f"{pip} sentence-transformers"),
        ("molecules", lambda: _version("rdkit", "rdkit"), f"{pip} rdkit"),
    ]
    results = []
    for name, check, install in checks:
        try:
            result = {"status": "ok" if (detail := check()) != NO_GPU else "absent", "detail": detail}
        except _Missing:
            result = {"status": "missing", "detail": "not installed", "install": install}
        except Exception as error:
            result = {"status": "broken", "detail": str(error).splitlines()[0], "install": install}
        results.append({"name": name, **result})
    return results


def show(results: list[dict[str, Any]], settings: Settings) -> None:
    """Optional parts may be missing; a broken one fails the command."""
    for result in results:
        print(f"{result['name']:<15}{result['status']:<9}{result['detail']}")
        if "install" in result:
            print(f"{'':<24}{result['install']}")
    if broken := [result["name"] for result in results if result["status"] == "broken"]:
        raise DistgpError(f"{' and '.join(broken)}: installed, but not working. See the line to run above.")
