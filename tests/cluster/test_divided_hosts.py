"""The passes over the edges, divided among hosts that have nothing in common but S3. Run by `make test-cluster`."""

import re

import pytest

import distgp
from distgp.store.reader import Store
from tests.cluster import s3
from tests.cluster.machines import DISTGP, HEAD, fetched, started_cluster
from tests.representations import assert_equal_products, saved_arrays

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

EDGES = 1_200_000
DATASET = f"synthetic:reddit,nodes=12000,edges={EDGES},features=128"


@pytest.fixture(scope="module")
def alone(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("alone")
    store = distgp.shard(dataset=DATASET, out=folder / "store", parts=8, workers=1)
    return store, distgp.pretrain(store, out=folder / "model", steps=0, workers=1)


def decoded_bytes(host):
    """The bytes of the store's edges and features in a host's cache."""
    listing = host.run("sh", "-c", "du -sb $DISTGP_CACHE/*/*/csr-*/ $DISTGP_CACHE/*/*/nodes-x-*/ 2>/dev/null || true")
    return sum(int(line.split()[0]) for line in listing.splitlines())


def command(store, hosts, out):
    return *DISTGP, "pretrain", store, "--out", out, "--steps", 0, "--address", HEAD, "--workers", hosts


@pytest.mark.parametrize("hosts", [2, 4])
def test_each_host_holds_its_share_and_the_job_outlives_one(alone, tmp_path, hosts, capsys):
    store, model = alone
    with started_cluster(tmp_path, hosts) as cluster:
        head = cluster.head
        said = head.run(*command(store, hosts, f"{s3.BUCKET}/whole"), "--placement", "sharded")
        whole = Store.open(store).manifest.decoded_bytes
        shares = [decoded_bytes(host) / whole for host in cluster.workers]
        exchanged = sum(1e6 * float(size) for size in re.findall(r"exchanged ([\d.]+) MB", said))
        with capsys.disabled():
            print(
                f"\n{hosts} hosts hold {[round(share, 2) for share in shares]}: {exchanged / EDGES:.0f} bytes an edge"
            )
        assert f"{hosts} workers shared the passes" in said and decoded_bytes(head) == 0
        assert shares == pytest.approx([1 / hosts] * hosts, rel=0.35)
        assert_equal_products(
            saved_arrays(fetched(head, f"{s3.BUCKET}/whole", tmp_path / "whole")), saved_arrays(model)
        )
        if hosts == 2:  # With one host left, there would be nothing to divide.
            return

        job = head.start(*command(store, hosts, f"{s3.BUCKET}/broken"), "--placement", "sharded")
        assert any(line.startswith("Computing the representation") for line in job.stdout)
        cluster.workers[1].kill()
        said = job.communicate()[0]
        assert job.returncode == 0 and "3 workers shared the passes" in said, said
        broken = fetched(head, f"{s3.BUCKET}/broken", tmp_path / "broken")
        assert_equal_products(saved_arrays(broken), saved_arrays(model))
