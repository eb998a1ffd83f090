"""The paths that Arrow's file systems expect for each kind of URI. No file system is opened."""

import pytest

from distgp import InputError
from distgp.io.location import Location


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("s3://bucket/a/b/", "bucket/a/b"),
        ("s3://bucket/a/b/?region=eu-west-1", "bucket/a/b"),
        ("s3://bucket/a/b?endpoint_override=http://127.0.0.1:9000/&region=x", "bucket/a/b"),
        ("s3://bucket/day=1/a?#/b", "bucket/day=1/a?#/b"),
        ("gs://anonymous@bucket/a/b", "bucket/a/b"),
        ("hdfs://namenode:8020/a/b?user=me", "/a/b"),
        ("hdfs:///a/b", "/a/b"),
        ("abfs://container@account.dfs.core.windows.net/a/b", "container/a/b"),
        ("abfss://account.blob.core.windows.net/container/a/b", "container/a/b"),
        ("abfs://account@127.0.0.1:10000/container/a/b", "container/a/b"),
        ("abfs://account@container/a/b", "container/a/b"),
        ("/a?x=1/b", "/a?x=1/b"),
    ],
)
def test_a_uri_has_arrows_path_and_keeps_its_options(uri, path):
    place = Location.of(uri)
    assert (place.path, place.name) == (path, "b")
    assert (place / "c").path == f"{path}/c" and (place / "c").parent == place
    assert place.beside(".lock").path == f"{path[:-1]}.b.lock"
    assert Location.of(place.with_ending(".partial").uri).path == f"{path}.partial"


def test_keys_in_a_uri_are_refused_without_being_repeated():
    with pytest.raises(InputError, match="must not hold keys") as refusal:
        Location.of("s3://key:hidden@bucket/a")
    assert "hidden" not in str(refusal.value)
