"""Outputs that appear whole or not at all, and that an interrupted job can go on with."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from distgp.errors import InputError
from distgp.io.document import Document
from distgp.io.location import Location
from distgp.io.lock import exclusive

UNFINISHED = "unfinished.json"
SCRATCH = "scratch"


def _exists(target: Location) -> InputError:
    return InputError(f"{target} already exists. Pass --overwrite to replace it, or choose another --out.")


@dataclass(frozen=True)
class Output:
    """A folder being written. It becomes a result when `commit` writes its document."""

    target: Location
    #: Where to write: the target itself, or a folder beside it while an earlier result is still in place.
    folder: Location
    #: Whether `folder` holds the work of an interrupted job with the same settings.
    resumed: bool

    @property
    def scratch(self) -> Location:
        """Space that every worker can see. It outlives an interruption, and is removed by `commit`."""
        return self.folder / SCRATCH

    def commit(self, document: Document) -> None:
        self.scratch.delete()
        document.write(self.folder)
        (self.folder / UNFINISHED).delete()
        if self.folder == self.target:
            return
        (self.target / document.FILE).delete()
        self.target.delete()
        if self.target.is_local:
            os.rename(self.folder.path, self.target.path)
            return
        # Object storage cannot move a folder.
        for name in sorted(self.folder.files(), key=lambda name: name == document.FILE):
            self.folder.fs.copy_file((self.folder / name).path, (self.target / name).path)
        self.folder.delete()


def check_target(target: Location, kind: type[Document], overwrite: bool) -> None:
    """Refuse a target that holds something which this job may not replace."""
    if kind.found_in(target):
        if not overwrite:
            raise _exists(target)
        if f'"distgp-{kind.KIND}"'.encode() in (target / kind.FILE).read():
            return
    elif not target.exists() or (target.is_folder() and (not target.files() or (target / UNFINISHED).exists())):
        return
    raise InputError(
        f"{target} already exists and is not a distgp {kind.KIND}, so not even --overwrite replaces it. "
        "Remove it, or choose another --out."
    )


@contextmanager
def open_output(
    target: Location, kind: type[Document], settings: Mapping[str, Any], overwrite: bool
) -> Iterator[Output]:
    """Claim `target` for a `kind` of result.

    `settings` holds, as JSON values, all that the result depends on. Interrupted work is resumed if they are the
    same, and otherwise refused, or discarded under `overwrite`. Work that fails on bad input is removed unless it was
    resumed, so that the corrected command starts clean.
    """
    with exclusive(target):
        check_target(target, kind, overwrite)
        folder = _work_folder(target, kind)
        if folder != target:
            check_target(folder, kind, overwrite)
        resumed = _resumable(folder, json.loads(json.dumps(settings)), overwrite)
        if not resumed:
            for name in folder.files():
                (folder / name).delete()
            (folder / UNFINISHED).write(json.dumps(settings).encode())
        try:
            yield Output(target, folder, resumed)
        except BaseException as error:
            if folder.files() == [UNFINISHED] or (isinstance(error, InputError) and not resumed):
                folder.delete()
            raise


def _work_folder(target: Location, kind: type[Document]) -> Location:
    return Location(f"{target.uri}.partial") if kind.found_in(target) else target


def unfinished_settings(target: Location, kind: type[Document]) -> dict[str, Any]:
    """The settings of an interrupted job for this target; none if there is no such job, or they are damaged."""
    return _read_settings(_work_folder(target, kind))


def _read_settings(folder: Location) -> dict[str, Any]:
    if not (folder / UNFINISHED).exists():
        return {}
    try:
        return dict(json.loads((folder / UNFINISHED).read()))
    except (ValueError, TypeError):
        return {}


def _resumable(folder: Location, settings: dict[str, Any], overwrite: bool) -> bool:
    if not (folder / UNFINISHED).exists():
        return False
    earlier = _read_settings(folder)
    changed = [key for key in {**earlier, **settings} if earlier.get(key) != settings.get(key)]
    if changed and not overwrite:
        detail = "; ".join(f"{key} was {earlier.get(key)!r}, now {settings.get(key)!r}" for key in changed[:3])
        raise InputError(
            f"{folder} holds an unfinished job with other settings or data ({detail}). "
            "Repeat the earlier command to resume it, or pass --overwrite to start again."
        )
    return not changed


@contextmanager
def open_file(target: Location, overwrite: bool) -> Iterator[pa.NativeFile]:
    """Claim `target` for a single file, which appears when the block ends."""
    with exclusive(target):
        if target.is_folder():
            raise InputError(f"{target} is a folder. Give --out the name of a file.")
        if target.exists() and not overwrite:
            raise _exists(target)
        with target.writer() as stream:
            yield stream
