"""Merge small segments, so that readers open few files. Internal ids stay as they are."""

from dataclasses import replace

from distgp.formats.manifest import SEGMENTS, Manifest, Segment
from distgp.ingest.append.segment import SegmentWriter
from distgp.store import merge
from distgp.store.reader import Store

MAX_SEGMENTS = 8
#: A segment joins the newer ones if it has at most so many times their bytes. So a row is rewritten only a few times.
SIZE_RATIO = 2


def _files_of(manifest: Manifest, segment: Segment) -> list[str]:
    return [name for name in manifest.files if name.startswith(f"{SEGMENTS}/{segment.name}/")]


def _newest_small(manifest: Manifest) -> list[Segment]:
    sizes = [sum(manifest.files[name].bytes for name in _files_of(manifest, one)) for one in manifest.segments]
    count = 2
    while count < len(sizes) and sizes[-count - 1] <= SIZE_RATIO * sum(sizes[-count:]):
        count += 1
    return manifest.segments[-count:]


def compacted(store: Store) -> Manifest:
    """Its manifest, after a merge if it has too many segments. Readers may still need the old files, which stay."""
    manifest = store.manifest
    if len(manifest.segments) <= MAX_SEGMENTS:
        return manifest
    chosen = _newest_small(manifest)
    store = replace(store, verifies=True)  # or damage would get a new checksum
    with SegmentWriter(store, f"{chosen[0].name.partition('-')[0]}-{chosen[-1].name}") as writer:
        for table in ("nodes", "graphs"):
            for rows in store.row_groups(manifest.segment_files(table, chosen)):
                writer.add(table, rows)
        for pieces in merge.in_step([store.row_groups([name]) for name in manifest.segment_files("edges", chosen)]):
            writer.add("edges", merge.latest_edges(list(pieces.values())))
        for pieces in merge.in_step([store.row_groups([name]) for name in manifest.segment_files("history", chosen)]):
            writer.add("history", merge.ordered_history(pieces, None))
    merged = {name for segment in chosen for name in _files_of(manifest, segment)}
    return manifest.model_copy(
        update={
            "segments": [*manifest.segments[: -len(chosen)], writer.segment],
            "retired": [segment.name for segment in chosen[:-1]],  # no reader has seen the last
            "files": {name: checksum for name, checksum in manifest.files.items() if name not in merged}
            | writer.files(),
        }
    )
