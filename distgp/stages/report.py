"""Write one self-contained HTML page on a run, a store, a model or prompts."""

from typing import ClassVar

from pydantic import Field

from distgp.errors import InputError
from distgp.log import logger
from distgp.stages.base import PathText, VerbSettings


class Settings(VerbSettings):
    POSITIONAL: ClassVar[tuple[str, ...]] = ("folder",)

    folder: PathText = Field(description="The folder of a run, a store, a model, a start or prompts.")
    out: PathText | None = Field(None, description="An .html file. Default: report.html in that folder.")
    overwrite: bool = Field(False, description="Replace an existing page.")

    def check(self, place: str) -> None:
        if self.out and not self.out.lower().endswith((".html", ".htm")):
            raise InputError(f"{place}: the name of --out must end in .html, and {self.out} does not.")


def execute(settings: Settings) -> str:
    """Write an HTML page on a run, a store, a model or prompts, which works offline. Returns the page's path."""
    from distgp.io.location import Location
    from distgp.io.output import open_file
    from distgp.reporting.contents import gather, kind_of
    from distgp.reporting.page import render

    folder = Location.of(settings.folder)
    kind, target = kind_of(folder), Location.of(settings.out or folder / "report.html")
    with open_file(target, settings.overwrite) as stream:
        stream.write(render(folder.name, f"distgp {kind.KIND} report", gather(folder)))
    logger.info(f"Wrote the report {target}.")
    return target.uri
