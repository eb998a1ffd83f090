import base64
from dataclasses import dataclass, field
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

from distgp.formats.manifest import FeatureSpace
from distgp.formats.prompts import PromptsRecord
from distgp.formats.records import StoreReference

#: Names that mean something to HTML, XML, mathtext, a legend or a template.
AWKWARD = ["<script>alert(1)</script>", r"$\frac{a$ & $5", '_"x" {{ 7 * 7 }}', "图\x08表"]


def drawn_text(image):
    """The words in a chart. Parsing it also shows that it is well-formed."""
    root = ElementTree.fromstring(base64.b64decode(image.removeprefix("data:image/svg+xml;base64,")))
    return [element.text.strip() for element in root.iter("{http://www.w3.org/2000/svg}text")]


def prompts_record(method, tasks=1, **fields):
    store = StoreReference(path="store", fingerprint="0" * 32)
    usual = {"options": {}, "level": "node", "seed": 0, "features": FeatureSpace(width=1), "failed": 0, "chunks": 1}
    return PromptsRecord(method=method, tasks=tasks, store=store, **usual | fields)


@dataclass
class Page(HTMLParser):
    """A report's tags, its text by tag, its pictures by title, and its tables as rows of text."""

    tags: set = field(default_factory=set)
    texts: dict = field(default_factory=dict)
    pictures: dict = field(default_factory=dict)
    tables: list = field(default_factory=list)
    inside: str = ""

    @staticmethod
    def read(path):
        page = Page()
        HTMLParser.__init__(page)
        page.feed(Path(path).read_text("utf-8"))
        return page

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.inside = tag
        if tag == "img":
            self.pictures[dict(attrs)["alt"]] = dict(attrs)["src"]
        elif tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")

    def handle_endtag(self, tag):
        self.inside = ""

    def handle_data(self, data):
        self.texts.setdefault(self.inside, []).append(data)
        if self.inside in ("td", "th"):
            self.tables[-1][-1][-1] += data

    def table(self, column):
        """The first table with this column, as one dictionary per row."""
        header, *rows = next(table for table in self.tables if column in table[0])
        return [dict(zip(header, row, strict=True)) for row in rows]
