"""The chains of relations along which a node of some kind is described.

A *hop* is a step that can reach many rows, such as from a customer to their orders. Steps to the one row that a column
links to, such as from an order to its product, are nearly free, and count as part of the hop.
"""

from typing import TypeAlias

from distgp.formats.manifest import EdgeType, Manifest, edge_types

Path: TypeAlias = tuple[EdgeType, ...]

MAX_HOPS = 2
MAX_STEPS = 3
#: For each kind, nearest first. It bounds the cost in a schema of many tables.
MAX_PATHS = 48


def hops(path: Path) -> int:
    return sum(not step.to_one for step in path)


def _undoes(step: EdgeType, earlier: EdgeType) -> bool:
    return step.relation == earlier.relation and step.number != earlier.number


def _to_peers(path: Path, step: EdgeType) -> bool:
    """Whether it ends a way out through a table of pairs and back, as from a paper to its authors' other papers."""
    return len(path) == MAX_STEPS and _undoes(path[2], path[1]) and _undoes(step, path[0])


def paths_from(manifest: Manifest, kind: int) -> list[Path]:
    """The empty path, which is the node itself, comes first."""
    types = edge_types(manifest.relations)
    found: list[Path] = [()]
    for path in found:
        for step in types:
            if step.start != (path[-1].end if path else kind) or hops((*path, step)) > MAX_HOPS:
                continue
            returns = bool(path) and step.to_one and _undoes(step, path[-1])
            if not returns and (len(path) < MAX_STEPS or _to_peers(path, step)):
                found.append((*path, step))
        if len(found) > MAX_PATHS**2:
            break
    return sorted(found, key=lambda path: (hops(path), min(len(path), MAX_STEPS), -len(path)))[:MAX_PATHS]
