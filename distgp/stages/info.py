"""The `info` verb, which describes a store, a model, a start, prompts or a run. It imports neither torch nor Ray."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distgp.errors import InputError
from distgp.formats.manifest import Manifest, Revision
from distgp.formats.prompts import PromptsRecord, StartRecord
from distgp.formats.records import ModelRecord, RunRecord, StoreReference
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.io.output import UNFINISHED
from distgp.settings import InfoSettings
from distgp.store.reader import find_store


def _imbalance(sizes: list[int]) -> float:
    """Return the size of the largest part divided by the mean size. Equal parts give 1."""
    return round(max(sizes) * len(sizes) / sum(sizes), 3) if any(sizes) else 1.0


def _relational(manifest: Manifest) -> dict[str, Any]:
    tables = manifest.tables
    span = manifest.time
    relations = []
    for relation in manifest.relations:
        ends = {"from": tables[relation.source].name, "to": tables[relation.target].name} if tables else {}
        relations.append({"name": relation.name, **ends, "links": relation.links})
    return {
        "tables": [
            {
                "name": table.name,
                "rows": sum(table.rows),
                "key": table.key,
                "time": table.time,
                "columns": len(table.columns),
            }
            for table in tables
        ],
        "relations": relations,
        "time_range": span and {"first": span.show(span.first), "last": span.show(span.last)},
    }


def _growth(earlier: Revision, manifest: Manifest) -> dict[str, Any]:
    """Return the counts that were appended since a revision, and their shares of today's nodes and edges."""
    added = {name: getattr(manifest, name) - getattr(earlier, name) for name in ("nodes", "edges", "graphs")}
    shares = {f"{name}_share": round(added[name] / max(getattr(manifest, name), 1), 4) for name in ("nodes", "edges")}
    return {name: count for name, count in added.items() if name != "graphs" or manifest.graphs} | shares


def _appended(manifest: Manifest) -> dict[str, Any]:
    since = _growth(manifest.revisions[0], manifest)
    return {"appends": len(manifest.revisions), "segments": len(manifest.segments), "since_sharding": since}


def _since(stores: list[StoreReference], folder: Location, earlier: dict[str, list[StoreReference]]) -> dict[str, Any]:
    """Return how much a store has grown since earlier events, such as pretraining.

    Args:
        stores: The stores to look at. The first that can be found and has grown is used.
        folder: The result that refers to them.
        earlier: For each event's name, the stores as they were then.
    """
    found: dict[str, Any] = {}
    for reference in stores:
        with suppress(InputError, OSError):
            manifest = find_store(reference, folder).manifest
            revisions = {revision.fingerprint: revision for revision in manifest.revisions}
            for name, then in earlier.items():
                for fingerprint in revisions.keys() & {one.fingerprint for one in then}:
                    found.setdefault(name, _growth(revisions[fingerprint], manifest))
    return found


def _changes(record: Document, folder: Location) -> dict[str, Any]:
    if isinstance(record, ModelRecord):
        return _since(record.stores, folder, {"since_pretraining": record.stores})
    if isinstance(record, PromptsRecord):
        pretrained_on = ModelRecord.read(folder / "model").stores if ModelRecord.found_in(folder / "model") else []
        return _since([record.store], folder, {"since_pretraining": pretrained_on, "since_tuning": [record.store]})
    return {}


def _prompts(record: PromptsRecord) -> dict[str, Any]:
    described = _plain(record) | {"store": record.store.path, "features": record.features.width}
    return described if described.pop("are_related") else described | {"summary": {}}


def _store(manifest: Manifest) -> dict[str, Any]:
    labels = []
    for level, columns in manifest.labels.items():
        for column in columns:
            classes = len(column.classes) if column.classes else None
            labels.append({"level": level, "name": column.name, "classes": classes, "labelled": column.labelled})
    return {
        "source": manifest.source,
        "generated": manifest.generated,
        "nodes": manifest.nodes,
        "edges": manifest.edges,
        "features": manifest.node_features.width,
        "graphs": manifest.graphs or 1,
        "collection": bool(manifest.graphs),
        "directed": manifest.directed,
        "weighted": manifest.weighted,
        "feature_origin": manifest.node_features.origin,
        "text_model": manifest.node_features.text_model,
        "dtype": manifest.dtype,
        "edge_features": manifest.edge_features.width if manifest.edge_features else 0,
        "held_out_edges": manifest.held_out,
        "kinds": [table.name for table in manifest.tables] or (list(manifest.kinds) if manifest.kinds else None),
        **(_relational(manifest) if manifest.is_relational else {}),
        "labels": labels,
        "parts": len(manifest.parts),
        "partitioner": manifest.partitioner,
        "node_imbalance": _imbalance([part.nodes for part in manifest.parts]),
        "edge_imbalance": _imbalance([part.edges for part in manifest.parts]),
        "edge_cut": round(sum(part.cut for part in manifest.parts) / max(manifest.edges, 1), 4),
        **(_appended(manifest) if manifest.revisions else {}),
        **({"overlap": manifest.overlap} if manifest.overlap else {}),
        "bytes": sum(file.bytes for file in manifest.files.values()),
        "fingerprint": manifest.fingerprint,
        "notes": manifest.notes,
    }


def _plain(record: Document) -> dict[str, Any]:
    left_out = {"files", "signatures", "spaces", "edge_features", "input_structure", "borrowed"}
    return record.model_dump(mode="json", exclude=left_out)


def _model(record: ModelRecord) -> dict[str, Any]:
    features = [space.width for space in record.spaces]
    stores = [store.path for store in record.stores]
    return _plain(record) | {"features": features, "stores": stores, "sampler": record.schedule.get("sampler")}


_KINDS: dict[type[Document], Callable[[Any], dict[str, Any]]] = {
    Manifest: _store,
    ModelRecord: _model,
    PromptsRecord: _prompts,
    StartRecord: lambda record: _plain(record) | {"features": record.features and record.features.width},
    RunRecord: _plain,
}


def run(settings: InfoSettings) -> dict[str, Any]:
    folder = Location.of(settings.path)
    for kind, describe in _KINDS.items():
        if kind.found_in(folder):
            record = kind.read(folder)
            return {"kind": kind.KIND, "version": record.version, **describe(record), **_changes(record, folder)}
    if not folder.exists():
        raise InputError(f"{folder}: not found.")
    if folder.is_folder() and (folder / UNFINISHED).exists():
        raise InputError(f"{folder}: is unfinished. Repeat the command that began it, to resume.")
    raise InputError(f"{folder}: is not a store, a model, a start, prompts or a run.")
