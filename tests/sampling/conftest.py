import pytest

from distgp.sampling import backends


@pytest.fixture(params=["pyg-lib", "numba", "torch"])
def keyed(request, monkeypatch):
    """The `keyed` argument that selects each back end in turn."""
    if request.param == "pyg-lib" and not backends.has_pyg_lib():
        pytest.skip("pyg-lib is not installed")
    if request.param == "torch":
        monkeypatch.setattr(backends, "kernels", lambda tensor: None)
    return request.param != "pyg-lib"
