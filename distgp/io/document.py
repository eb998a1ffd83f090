"""The versioned JSON file that describes, and completes, each saved folder."""

import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from distgp.config import Config
from distgp.errors import InputError
from distgp.io.location import Location

MAX_DOCUMENT_BYTES = 256 << 20

#: A name inside a saved folder. It cannot point out of that folder.
RelativeName = Annotated[str, Field(pattern=r"^[\w-][\w.-]*(/[\w-][\w.-]*)*$")]
#: A hash made by `config.digest`. Cache folders are named after these.
Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class NewerFormat(InputError):
    """The error for a folder that a later release of distgp has saved."""


class Checksum(Config):
    """The size and the SHA-256 of a saved file."""

    bytes: int
    sha256: str

    @classmethod
    def of(cls, file: Location) -> Self:
        return cls(bytes=file.info().size, sha256=file.sha256())

    def verify(self, file: Location) -> Location:
        """Return `file` if it is still as it was written, and raise an `InputError` otherwise."""
        size = file.info().size
        if size is None:
            cause = "is missing"
        elif size != self.bytes:
            cause = f"is damaged: it has {size:,} bytes, not {self.bytes:,}"
        elif file.sha256() != self.sha256:
            cause = "is damaged: its checksum does not match"
        else:
            return file
        raise InputError(f"{file} {cause}. Restore it from a copy, or run the stage that made it again.")


class Document(Config):
    """The JSON file that describes a saved folder, with the checksums of its data in `files`.

    It is written last, so a folder without it is not a result.
    """

    KIND: ClassVar[str]
    FILE: ClassVar[str]
    VERSION: ClassVar[int] = 1

    files: dict[RelativeName, Checksum] = Field(default_factory=dict)
    _older_version: int | None = PrivateAttr(None)

    @property
    def version(self) -> int:
        """The format version of the file that this document was read from."""
        return self._older_version or self.VERSION

    def write(self, folder: Location) -> None:
        content = {"format": f"distgp-{self.KIND}", "version": self.VERSION, **self.model_dump(mode="json")}
        (folder / self.FILE).write(json.dumps(content, indent=1).encode())

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        """Return the content of a file of this format version as the current version would hold it."""
        return content

    @classmethod
    def found_in(cls, folder: Location) -> bool:
        return folder.is_folder() and (folder / cls.FILE).exists()

    @classmethod
    def read(cls, folder: Location) -> Self:
        """Read, migrate and validate the document in a folder."""
        file = folder / cls.FILE
        if not cls.found_in(folder):
            cause = f"it has no {cls.FILE}, so it is unfinished or something else" if folder.exists() else "not found"
            raise InputError(f"{folder}: no {cls.KIND} here ({cause}).")
        if file.info().size > MAX_DOCUMENT_BYTES:
            raise InputError(f"{file}: larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MB.")
        try:
            content = json.loads(file.read())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}: damaged, not valid JSON ({error}).") from None
        if not isinstance(content, dict) or content.pop("format", None) != f"distgp-{cls.KIND}":
            raise InputError(f"{file}: does not describe a distgp {cls.KIND}.")
        version = content.pop("version", None)
        if not isinstance(version, int) or version < 1:
            raise InputError(f"{file}: damaged, it has no format version.")
        if version > cls.VERSION:
            raise NewerFormat(
                f"{file}: format version {version} is newer than this distgp reads ({cls.VERSION}). Upgrade distgp."
            )
        document = cls.parse(cls.migrated(content, version), str(file))
        if version < cls.VERSION:
            document._older_version = version
        return document

    def verified(self, folder: Location, name: str) -> Location:
        """Return the location of the data file `name`, after confirming its checksum."""
        if name not in self.files:
            raise InputError(f"{folder / self.FILE}: damaged, it does not list {name}.")
        return self.files[name].verify(folder / name)
