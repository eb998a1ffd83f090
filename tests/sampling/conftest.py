import pytest

from distgp.sampling import backends


@pytest.fixture(params=["pyg-lib", "numba", "torch"])
def backend(request, monkeypatch):
    """Each sampler in turn, and the keyed one with and without Numba."""
    if request.param == "pyg-lib" and not backends.has_pyg_lib():
        pytest.skip("pyg-lib is not installed")
    if request.param == "torch":
        monkeypatch.setattr(backends, "kernels", lambda tensor: None)
    return "pyg-lib" if request.param == "pyg-lib" else "keyed"
