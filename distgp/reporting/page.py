"""Turn sections into one HTML page that needs no script, no other file and no network."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import groupby

import jinja2

from distgp.reporting.blocks import Section


def render(title: str, subtitle: str, sections: Sequence[Section]) -> bytes:
    own = files(__package__)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["by_kind"] = lambda blocks: [(k, list(run)) for k, run in groupby(blocks, lambda b: b.kind)]
    page = environment.from_string((own / "page.html").read_text("utf-8")).render(
        title=title,
        subtitle=subtitle,
        sections=sections,
        style=(own / "page.css").read_text("utf-8"),
    )
    return page.encode(errors="replace")
