"""Write docs/api.md, the reference of the Python API, from the signatures and docstrings of `distgp.__all__`.

python docs/generate_api.py
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import distgp

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "From tables to predictions": ["schema", "shard", "pretrain", "meta", "tune", "predict", "suggest", "embed", "run"],
    "Serving": ["serve", "Predictor"],
    "Inspecting": ["report", "info", "cache", "doctor"],
    "Working with PyG": ["load_encoder", "to_pyg", "pyg_stores", "pyg_encoder"],
    "Your own encoder": ["register_encoder", "Layer", "aggregate"],
    "Your own pretraining method": ["register_objective", "Objective", "ObjectiveConfig"],
    "Your own tuning method": ["register_tuner", "Tuner", "TunerConfig", "Prompt"],
    "Errors": ["DistgpError", "InputError", "TaskError"],
}
INTRODUCTION = """\
# Python API

<!-- docs/generate_api.py writes this page from the docstrings. Edit those, and run it again. -->

This page lists every public name of the package `distgp`. The [tutorial](tutorial.md) shows the main functions in use,
and [Your own methods](extending.md) has examples of the base classes."""
#: An indented "name: text" entry of a docstring, with the lines that continue it.
ENTRY = re.compile(r"^    (\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)
WIDTH = 120


def prose(docstring: str | None) -> Iterator[str]:
    """Yield a docstring's paragraphs as Markdown. Lists of arguments or attributes become tables."""
    for paragraph in docstring.split("\n\n") if docstring else []:
        title, _, body = paragraph.partition("\n")
        if title in ("Returns:", "Yields:", "Raises:"):
            yield f"**{title}** {' '.join(body.split())}"
        elif entries := ENTRY.findall(paragraph):
            yield table("Attribute" if title == "Attributes:" else "Argument", entries)
        else:
            yield paragraph


def table(heading: str, entries: list[tuple[str, str]]) -> str:
    """Return a Markdown table of names and their meanings."""
    rows = [f"| `{name}` | {' '.join(text.split()).replace('|', '&#124;')} |" for name, text in entries]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *rows])


def signature(name: str, function: ast.FunctionDef) -> str:
    """Return a function's signature as a block of code, with one parameter a line if it is long."""
    arguments = function.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = [parameter(*pair) for pair in zip(arguments.args, defaults, strict=True) if pair[0].arg != "self"]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (parameter(arguments.vararg) if arguments.vararg else ""))
    parameters += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + parameter(arguments.kwarg))
    returns = f" -> {annotation(function.returns)}" if function.returns and function.name != "__init__" else ""
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {one}," for one in parameters), f"){returns}"])
    return f"```python\n{text}\n```"


def parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    """Return a parameter with its type and its default. A default that is a named constant is shown by its value."""
    text = f"{argument.arg}: {annotation(argument.annotation)}" if argument.annotation else argument.arg
    if isinstance(default, ast.Name) and hasattr(distgp.api, default.id):
        default = ast.Constant(getattr(distgp.api, default.id))
    return f"{text} = {ast.unparse(default)}" if default else text


def annotation(node: ast.expr) -> str:
    """Return a type as text, without the quotes of a forward reference."""
    return str(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def commented_names(body: list[ast.stmt], source: str) -> list[tuple[str, str]]:
    """Return the public names that a module or class assigns under a `#:` comment, each with its comment."""
    lines = source.splitlines()
    entries = []
    for statement in body:
        if isinstance(statement, ast.AnnAssign) and not ast.unparse(statement.target).startswith("_"):
            comment = re.search(r"(?:^ *#:.*\n)*\Z", "\n".join([*lines[: statement.lineno - 1], ""]), re.MULTILINE)
            if comment and comment.group():
                entries.append((ast.unparse(statement.target), comment.group().replace("#:", "")))
    return entries


def describe(name: str) -> Iterator[str]:
    """Yield the paragraphs about one public function or class."""
    source = textwrap.dedent(inspect.getsource(getattr(distgp, name)))
    (definition,) = ast.parse(source).body
    yield f"### `{name}`"
    if isinstance(definition, ast.FunctionDef):
        yield signature(f"distgp.{name}", definition)
        yield from prose(ast.get_docstring(definition))
        return
    methods = [member for member in definition.body if isinstance(member, ast.FunctionDef)]
    yield from (signature(f"distgp.{name}", method) for method in methods if method.name == "__init__")
    yield from prose(ast.get_docstring(definition))
    if attributes := commented_names(definition.body, source):
        yield table("Attribute", attributes)
    for method in methods:
        if method.name.startswith("_") or not ast.get_docstring(method):
            continue
        decorators = " ".join(map(ast.unparse, method.decorator_list))
        yield f"#### `{name}.{method.name}`"
        if "property" not in decorators:
            yield signature(method.name, method).replace("(cls, ", "(").replace("(cls)", "()")
        if "abstractmethod" in decorators:
            yield "A subclass must implement this method."
        yield from prose(ast.get_docstring(method))


def page() -> str:
    """Return the text of docs/api.md."""
    if differing := set(distgp.__all__) ^ {name for names in SECTIONS.values() for name in names}:
        raise SystemExit(f"SECTIONS and distgp.__all__ differ in {sorted(differing)}. List each public name once.")
    index = [f"| {title} | {', '.join(map(link, names))} |" for title, names in SECTIONS.items()]
    parts = [INTRODUCTION, "\n".join(["| Topic | Names |", "|---|---|", *index]), "## Shared arguments"]
    parts += prose(inspect.getdoc(distgp.api))
    source = inspect.getsource(distgp.api)
    parts.append(table("Type", commented_names(ast.parse(source).body, source)))
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(paragraph for name in names for paragraph in describe(name))]
    return "\n\n".join(parts).replace("`help(distgp.api)`", "[Shared arguments](#shared-arguments)") + "\n"


def link(name: str) -> str:
    """Return a link to the section about a public name."""
    return f"[`{name}`](#{name.lower()})"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
