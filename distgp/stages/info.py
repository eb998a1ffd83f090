"""Describe a store, a model, a start, prompts or a run. Imports neither torch nor Ray."""

import json
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import Field

from distgp.errors import InputError
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.io.output import UNFINISHED
from distgp.stages.base import PathText, VerbSettings
from distgp.store.manifest import Manifest
from distgp.store.records import ModelRecord, PromptsRecord, RunRecord, StartRecord


class Settings(VerbSettings):
    POSITIONAL: ClassVar[tuple[str, ...]] = ("path",)

    path: PathText = Field(description="A store, a model, a start, prompts or a run's folder.")
    as_json: bool = Field(False, alias="json", description="Print JSON.")


def _store(manifest: Manifest) -> dict[str, Any]:
    parts, space = manifest.parts, manifest.node_features

    def imbalance(sizes: list[int]) -> float:
        """The largest part over the mean; 1 is even."""
        return round(max(sizes) * len(sizes) / sum(sizes), 3) if any(sizes) else 1.0

    return {
        **{"source": manifest.source, "generated": manifest.generated},
        **{"nodes": manifest.nodes, "edges": manifest.edges, "features": space.width, "graphs": manifest.graphs or 1},
        **{"collection": bool(manifest.graphs), "directed": manifest.directed, "weighted": manifest.weighted},
        **{"feature_origin": space.origin, "text_model": space.text_model, "dtype": manifest.dtype},
        "edge_features": manifest.edge_features.width if manifest.edge_features else 0,
        **{"held_out_edges": manifest.held_out, "kinds": manifest.kinds and list(manifest.kinds)},
        "labels": [
            {
                "level": level,
                "name": column.name,
                "classes": column.classes and len(column.classes),
                "labelled": column.labelled,
            }
            for level, columns in manifest.labels.items()
            for column in columns
        ],
        **{"parts": len(parts), "partitioner": manifest.partitioner},
        "node_imbalance": imbalance([part.nodes for part in parts]),
        "edge_imbalance": imbalance([part.edges for part in parts]),
        "edge_cut": round(sum(part.cut for part in parts) / max(manifest.edges, 1), 4),
        **{"bytes": sum(file.bytes for file in manifest.files.values()), "fingerprint": manifest.fingerprint},
        "notes": manifest.notes,
    }


def _model(record: ModelRecord) -> dict[str, Any]:
    described = record.model_dump(mode="json", exclude={"files", "spaces", "stores", "edge_features"})
    return described | {"features": [space.width for space in record.spaces], "stores": [s.path for s in record.stores]}


def _prompts(record: PromptsRecord) -> dict[str, Any]:
    described = record.model_dump(mode="json", exclude={"files"})
    return described | {"store": record.store.path, "features": record.features.width}


def _plain(record: Document) -> dict[str, Any]:
    return record.model_dump(mode="json", exclude={"files", "signatures"})


_KINDS: dict[type[Document], Callable[[Any], dict[str, Any]]] = {
    Manifest: _store,
    ModelRecord: _model,
    PromptsRecord: _prompts,
    StartRecord: _plain,
    RunRecord: _plain,
}


def execute(settings: Settings) -> dict[str, Any]:
    """Describe a store, a model, a start, prompts or a run. Returns a dictionary."""
    folder = Location.of(settings.path)
    for kind, describe in _KINDS.items():
        if kind.found_in(folder):
            return {"kind": kind.KIND, "version": kind.VERSION, **describe(kind.read(folder))}
    if folder.is_folder() and (folder / UNFINISHED).exists():
        raise InputError(f"{folder}: is unfinished. Repeat the command that began it, to resume.")
    raise InputError(
        f"{folder}: {'is not a store, a model, a start, prompts or a run' if folder.exists() else 'not found'}."
    )


def show(result: dict[str, Any], settings: Settings) -> None:
    if settings.as_json:
        print(json.dumps(result, indent=1))
        return
    for name, value in result.items():
        if value not in (None, "", [], {}):
            lines = value if isinstance(value, list) and isinstance(value[0], str | dict) else [value]
            if name == "summary":
                lines = [f"{metric} {spread['mean']:.4f} ± {spread['std']:.4f}" for metric, spread in value.items()]
            for number, line in enumerate(lines):
                print(f"{name.replace('_', ' ') * (number == 0):<16}{_text(line)}")


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(item)}" for name, item in value.items() if item is not None)
    return (
        {True: "yes", False: "no"}[value]
        if isinstance(value, bool)
        else f"{value:,}"
        if isinstance(value, int)
        else str(value)
    )
