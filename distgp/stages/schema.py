"""The `schema` verb, which drafts a schema from a folder of tables."""

from distgp.ingest.schema.draft import draft_schema
from distgp.io.location import Location
from distgp.io.output import open_file
from distgp.log import counted, logger
from distgp.settings import SchemaSettings


def run(settings: SchemaSettings) -> str:
    target = Location.of(settings.out)
    with open_file(target, settings.overwrite) as stream:
        text, tables = draft_schema(settings, target)
        stream.write(text.encode())
    doubts = counted(text.count("# CHECK"), "guess")
    logger.info(f"Wrote {target}: {counted(tables, 'table')}, with {doubts} marked CHECK. Read it before you shard.")
    return target.uri
