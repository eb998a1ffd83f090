"""Find the files of a path, folder or glob, and read them as text. xopen decompresses, and chardet finds encodings."""

import codecs
import glob
import io
import re
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from typing import IO
from urllib.parse import unquote

import chardet
from xopen import xopen

from distgp.errors import InputError
from distgp.io.location import Location
from distgp.tables.limits import MAX_ROW_CHARACTERS

START_BYTES = 512
_WILDCARD = re.compile(r"[*?\[]")
_HIDDEN = re.compile("(^|/)[._]")
#: The table formats whose own log says which of their files count, by the name of the log's folder.
_LOGGED = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
BLOCK_BYTES = 8 << 20
#: A word or two fit many encodings. So `WESTERN` is assumed, unless chardet's confidence in another one reaches
#: `MIN_CONFIDENCE`, or `MIN_LEAD` times its confidence in `WESTERN`.
WESTERN, MIN_CONFIDENCE, MIN_LEAD = "Windows-1252", 0.05, 4


def _natural_order(name: str) -> list[str | int]:
    """Return a key that sorts part-2 before part-10."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split("([0-9]{1,30})", name))]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) and ("**" in pattern or name.count("/") == pattern.count("/"))


def find_files(path: str, what: str) -> list[Location]:
    """Return the data files at a path, folder or glob in natural order, without hidden ones such as _SUCCESS."""
    if "://" in path and not path.startswith(("file://", "s3://", "gs://", "hdfs://", "abfs://", "abfss://")):
        raise InputError(f"{path}: only local paths and object storage can be read. Download the {what} file first.")
    place = Location.of(path)
    try:
        if place.is_folder():
            found = {place / name for name in place.files() if not _HIDDEN.search(name)}
        elif place.exists():
            return [place]
        elif not _WILDCARD.search(place.plain):
            raise InputError(f"{place}: the {what} file was not found. Check the path.")
        elif place.is_local:
            matched = [name for name in glob.glob(place.uri, recursive=True) if not name.endswith("_SUCCESS")]
            found = {file for name in matched for file in find_files(name, what)}
        else:
            folder = Location(_WILDCARD.split(place.plain)[0].rpartition("/")[0] + place.uri.removeprefix(place.plain))
            pattern = place.plain.removeprefix(f"{folder.plain}/")
            found = {folder / name for name in folder.files() if _matches(name, pattern) and not _HIDDEN.search(name)}
    except OSError as error:
        raise InputError(f"{place}: cannot be read ({error}).") from None
    if not found:
        raise InputError(f"{place}: no {what} files were found there. Check the path.")
    return sorted(found, key=lambda file: (_natural_order(file.uri), file.uri))


def refuse_logged(file: Location) -> None:
    """Refuse a data file that lies in a Delta, Hudi or Iceberg table, where other files may have replaced it."""
    folder = file.parent
    while "=" in folder.name or folder.name in ("data", "metadata"):
        folder = folder.parent
    for log, name in _LOGGED.items():
        found = (folder / log).children()
        if found and (name != "Iceberg" or any(one.name.endswith(".metadata.json") for one in found)):
            raise InputError(
                f"{folder}: is a table in the {name} format, whose files also hold deleted and outdated rows. Export "
                f"its current rows as Parquet; or in Python, read it with the {name} library and pass that table."
            )


def partition_values(file: Location, path: str, wanted: Collection[str]) -> dict[str, str | None]:
    """Return the columns that Spark and Hive keep in the names of folders, as in `year=2020/`.

    The folders of `path` itself count only for the `wanted` columns.
    """
    root, *after_wildcard = _WILDCARD.split(Location.of(path).plain)
    start = root.rfind("/") + 1 if after_wildcard else len(root)
    folders = [folder for folder in file.plain[:start].split("/") if unquote(folder.partition("=")[0]) in wanted]
    folders += file.plain[start:].split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def starts_with(file: Location) -> bytes:
    """Return a file's first bytes after decompression, which reveal its format."""
    with open_bytes(file) as stream:
        return read_bytes(stream, str(file), START_BYTES)


def read_bytes(stream: IO[bytes], name: str, count: int) -> bytes:
    """Read `count` bytes, and the rest of their last line unless that is long."""
    try:
        return stream.read(count) + stream.readline(100)
    except Exception as error:  # Each decompressor has its own errors.
        raise InputError(f"{name}: cannot be read ({error}). Check that the file is whole.") from None


def _encoding_of(piece: bytes) -> str | None:
    """Guess an encoding from the words that are not ASCII. Among many ids and numbers, chardet would miss them."""
    if b"\0" in piece:  # UTF-16 and UTF-32 have zero bytes in every line.
        return chardet.detect(piece)["encoding"]
    with suppress(UnicodeError):
        codecs.getincrementaldecoder("utf-8")().decode(piece)
        return "utf-8-sig"
    words = dict.fromkeys(word for word in re.split(rb'[\s,;"]+', piece) if not word.isascii())
    best, *others = chardet.detect_all(b" ".join(words), ignore_threshold=True)
    western = next((one["confidence"] for one in others if one["encoding"] == WESTERN), 0)
    is_open = best["confidence"] < MIN_CONFIDENCE and western * MIN_LEAD > best["confidence"]
    return WESTERN if is_open else best["encoding"]


class Text:
    """A stream of decoded text that counts its lines and refuses overlong ones."""

    def __init__(self, name: str, stream: IO[bytes], encoding: str | None) -> None:
        self.name = name
        #: The number of the last line that was read.
        self.number = 0
        self.warning: str | None = None
        self.pieces = self._decoded(stream, encoding)
        self._rest = ""
        self._unread: list[str] = []

    def _decoded(self, stream: IO[bytes], encoding: str | None) -> Generator[str, None, None]:
        """Yield decoded pieces. ASCII says nothing about the encoding, so the first piece with other bytes decides."""
        decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
        piece = None
        while piece != b"":
            piece = read_bytes(stream, self.name, BLOCK_BYTES)
            if not encoding and (not piece.isascii() or (self.number == 0 and b"\0" in piece[:2])):
                encoding = _encoding_of(piece)
                decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
                if encoding and not encoding.lower().startswith("utf"):
                    self.warning = self.warning or f"Read {self.name} as {encoding}. --encoding overrules this."
            try:
                yield decoder.decode(piece, final=not piece)
            except UnicodeError as error:
                line = self.number + piece[: getattr(error, "start", 0)].count(b"\n") + 1
                problem = f"is not text in {encoding or 'UTF-8'}. Save it as UTF-8, or pass --encoding"
                raise InputError(f"{self.name} line {line}: {problem}.") from None

    def _too_long(self) -> InputError:
        return InputError(
            f"{self.name} line {self.number + 1}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} "
            "characters. Check for missing line ends or an unclosed quote; keep long vectors in Parquet or .npy."
        )

    def block(self) -> str:
        """Return many whole lines as one string. The caller must count them, or give them back with `unread`."""
        if block := "".join(reversed(self._unread)):
            self._unread = []
            return block
        for piece in self.pieces:
            self._rest += piece
            if len(self._rest) > MAX_ROW_CHARACTERS and not re.search("[\r\n]", self._rest[: MAX_ROW_CHARACTERS + 1]):
                raise self._too_long()
            if end := max(self._rest.rfind("\n"), self._rest.rfind("\r", 0, -1)) + 1:
                block, self._rest = self._rest[:end], self._rest[end:]
                return block
        block, self._rest = self._rest, ""
        return block

    @staticmethod
    def lines_of(block: str) -> list[str]:
        return io.StringIO(block, newline="").readlines()

    def unread(self, block: str) -> list[str]:
        """Give a block back, to be read line by line. The returned list shrinks as `line` consumes it."""
        self._unread = self.lines_of(block)[::-1]
        return self._unread

    def peek(self) -> str:
        """Return the next line without consuming it, or "" at the end of the file."""
        return self._unread[-1] if self._unread or self.unread(self.block()) else ""

    def line(self) -> str:
        """Return the next line, or "" at the end of the file."""
        if not self.peek():
            return ""
        self.number += 1
        return self._unread.pop()


@contextmanager
def open_bytes(file: Location) -> Iterator[IO[bytes]]:
    try:
        with file.open() as raw, xopen(io.BufferedReader(raw), "rb", threads=0) as stream:
            yield stream
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error}). Check that the file is whole and readable.") from None


@contextmanager
def open_text(file: Location, encoding: str | None = None) -> Iterator[Text]:
    with open_bytes(file) as stream:
        text = Text(str(file), stream, encoding)
        with closing(text.pieces):  # The generator refers to `text`, and would keep its lines until a collection.
            yield text
