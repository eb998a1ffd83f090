import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Ray gives a worker one thread. With the same here, one worker and two can be compared to the bit.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Some tests import Ray before distgp does. Without this it would look up the route to an outside address.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="run with the stand-in GPU of tests/standin")


def pytest_configure(config):
    if config.getoption("--standin"):
        from tests import standin

        standin.install()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["DISTGP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data_dir():
    """The real datasets; see CONTRIBUTING.md for the folder's layout."""
    if not os.environ.get("DISTGP_DATA"):
        pytest.skip("set DISTGP_DATA to a folder with the real datasets")
    return Path(os.environ["DISTGP_DATA"]).resolve()


@pytest.fixture(scope="session")
def ray_executor(private_cache):
    """One private Ray instance for all tests. While it runs, any stage with workers=2 uses it."""
    from distgp.cluster.session import Session
    from distgp.settings import StageSettings

    with Session(StageSettings(workers=2, device="cpu")) as session:
        yield session.executor


def _sharded(tmp_path_factory, dataset, **settings):
    import distgp

    return distgp.shard(dataset=dataset, out=tmp_path_factory.mktemp("stores") / "store", workers=1, **settings)


@pytest.fixture(scope="session")
def small_store(tmp_path_factory, private_cache):
    """A generated graph of 400 labelled nodes, in two parts."""
    return _sharded(tmp_path_factory, "synthetic:small,nodes=400,edges=3000", parts=2)


@pytest.fixture(scope="session")
def collection_store(tmp_path_factory, private_cache):
    return _sharded(tmp_path_factory, "synthetic:graphs", parts=2)


@pytest.fixture(scope="session")
def cora_store(tmp_path_factory, private_cache, data_dir):
    return _sharded(tmp_path_factory, "planetoid:Cora", root=data_dir)


def _pretrained(tmp_path_factory, store):
    import distgp

    out = tmp_path_factory.mktemp("models") / "model"
    return distgp.pretrain(store, out=out, method="graphprompt", hidden=16, steps=5, batch_size=32, workers=1)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory, small_store):
    return _pretrained(tmp_path_factory, small_store)


@pytest.fixture(scope="session")
def collection_model(tmp_path_factory, collection_store):
    return _pretrained(tmp_path_factory, collection_store)


@pytest.fixture(scope="session")
def tune_communities(tmp_path_factory, private_cache):
    """`tune` on the graph of tests/communities.py, whose store and model are its `args[0]` and `keywords`."""
    from functools import partial

    import distgp
    from tests import communities

    store, model = communities.build(tmp_path_factory.mktemp("communities"))
    return partial(distgp.tune, store, model=model, **communities.ALONE)


@pytest.fixture(scope="session")
def typed_shop(tmp_path_factory, private_cache):
    """The store, model and prompts of tests/shop.py, from its schema."""
    from tests import shop

    return shop.build(tmp_path_factory.mktemp("typed"), shop.tables(), schema=shop.schema(shop.tables()))


@pytest.fixture(scope="session")
def timed_shop(tmp_path_factory, private_cache):
    """The same from its orders alone, as an edge list."""
    from tests import shop

    return shop.build(tmp_path_factory.mktemp("timed"), shop.tables(), edges=shop.edges(shop.tables()), time="placed")
