"""The `report` verb, which writes one self-contained HTML page on a run, a store, a model or prompts."""

from distgp.io.location import Location
from distgp.io.output import open_file
from distgp.log import logger
from distgp.reporting.contents import kind_of, read_sections
from distgp.reporting.page import render
from distgp.settings import ReportSettings


def run(settings: ReportSettings) -> str:
    folder = Location.of(settings.folder)
    kind = kind_of(folder)
    target = Location.of(settings.out or folder / "report.html")
    with open_file(target, settings.overwrite) as stream:
        stream.write(render(folder.name, f"distgp {kind.KIND} report", read_sections(folder)))
    logger.info(f"Wrote the report {target}.")
    return target.uri
