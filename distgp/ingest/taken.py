"""Know the files that a store has taken in, so that none of their rows counts twice.

The manifest's `inputs` list the hash of each such file's rows. For each path they also have one entry
"PATH:ROWS:HASH", with a hash of the path, and the number and the hash of the rows that it held last.
"""

import sys
from collections.abc import Iterable, Sequence

import numpy as np

from distgp.config import Config, digest
from distgp.errors import InputError


class InputFile(Config):
    """One file of the input, or a table in memory, whose rows would count twice if it were applied again."""

    #: The table that it is a part of.
    what: str
    #: A table in memory has none.
    path: str | None
    rows: int = 0
    #: The sum of the hashes of its rows.
    checksum: int = 0
    #: The store has taken in its rows up to this line before.
    seen_until: int = -1
    #: The hash of the rows that its path held when the store last read it.
    earlier: str | None = None

    @property
    def content(self) -> str:
        """The hash of its rows, whatever their order."""
        return digest(self.what, self.checksum % 2**64)

    @property
    def place(self) -> str:
        return digest(self.what, self.path)

    def with_rows(self, hashes: np.ndarray) -> "InputFile":
        return self.model_copy(update={"rows": self.rows + len(hashes), "checksum": self.checksum + int(hashes.sum())})


class IngestedFiles:
    """What a store's `inputs` say about the files that it has taken in."""

    def __init__(self, inputs: Sequence[str] = ()) -> None:
        self.contents = dict.fromkeys(entry for entry in inputs if ":" not in entry)
        self.by_place = {entry.partition(":")[0]: entry for entry in inputs if ":" in entry}

    def extended(self, file: InputFile, hashes: np.ndarray, lines: np.ndarray) -> InputFile:
        """Return a file that is being read, with its next rows, which have these hashes and line numbers.

        If the file has only grown since its path was last read, then the rows that it had at that time are seen.
        """
        seen_until = file.seen_until
        earlier = None
        if entry := self.by_place.get(file.place):
            _, rows, earlier = entry.split(":")
            rest = int(rows) - file.rows
            if 0 < rest <= len(hashes) and file.with_rows(hashes[:rest]).content == earlier:
                seen_until = int(lines[rest - 1])
        return file.with_rows(hashes).model_copy(update={"seen_until": seen_until, "earlier": earlier})

    def finished(self, file: InputFile) -> InputFile:
        """Return a file that has been read to its end. All of it is seen if its rows are those of an earlier file."""
        return file.model_copy(update={"seen_until": sys.maxsize}) if file.content in self.contents else file

    def refuse_edited(self, files: Sequence[InputFile]) -> None:
        """Refuse a changed file among others that come again, because it is unclear which of its rows are new."""
        contents = {file.content for file in files}
        repeated = {file.what for file in files if file.seen_until >= 0}
        for file in files:
            if file.what in repeated and file.seen_until < 0 and file.earlier and file.earlier not in contents:
                raise InputError(
                    f"{file.path}: the store has taken this file in, and its earlier rows have changed since, so they "
                    "could count twice. Append a file with only the further rows, or pass --overlap replace if these "
                    "files are a whole export."
                )

    def with_files(self, contents: Iterable[str], files: Iterable[InputFile]) -> list[str]:
        """Return the manifest's `inputs` after these have been taken in too."""
        places = {file.place: f"{file.place}:{file.rows}:{file.content}" for file in files if file.path}
        return [*(self.contents | dict.fromkeys(contents)), *(self.by_place | places).values()]
