"""Read a job, a schema or questions from YAML, within limits, remembering the line of each key."""

import os
import re
from dataclasses import dataclass
from datetime import date
from typing import Any

import yaml

from distgp.errors import InputError
from distgp.io.location import Location

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 20, 100_000
#: An environment variable, as ${NAME} or ${NAME:-default}.
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class YamlFile:
    """The content of a YAML file, with the line of each key for messages."""

    file: Location
    content: dict[str, Any]
    #: The line of each key, by its path of keys.
    lines: dict[tuple[str, ...], int]

    def path(self, path: str) -> str:
        """Resolve a path that the file names. A relative one starts at the file's folder."""
        absolute = "://" in path or os.path.isabs(os.path.expanduser(path))
        return Location.of(path if absolute else (self.file.parent / path).uri).uri

    def located(self, error: InputError, section: str | None) -> InputError:
        """Return `error` with this file in front, and the line of the key that it quotes or else of `section`."""
        quoted = re.search(r'"([^"]+)"', str(error))
        wanted = {quoted[1], f"{section}.{quoted[1]}"} if quoted else set()
        for path, line in self.lines.items():
            in_section = len(path) == 1 if section is None else path[0] in (section, "sweep")
            if in_section and path[-1].replace("-", "_") in wanted:
                return InputError(f"{self.file} line {line}: {error}")
        if section and (section,) in self.lines:
            return InputError(f"{self.file} line {self.lines[section,]}: {error}")
        return InputError(f"{self.file}: {error}")


class _Loader(yaml.SafeLoader):
    """Reads keys as they are written, so that "on" is no boolean. A list of names becomes "a,b"."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return {_key_text(key): self.construct_object(value, deep) for key, value in node.value}


class _NamesLoader(_Loader):
    """Reads values such as no and on as words too, because they may be the names of columns."""


_NamesLoader.add_constructor("tag:yaml.org,2002:bool", lambda _, node: node.value)


def _key_text(key: yaml.Node) -> str:
    parts = key.value if isinstance(key, yaml.SequenceNode) else [key]
    if not all(isinstance(part, yaml.ScalarNode) for part in parts):
        raise yaml.MarkedYAMLError(problem="a key must be a plain word", problem_mark=key.start_mark)
    return ",".join(part.value for part in parts)


def read_yaml(path: str, what: str, example: str) -> YamlFile:
    """Read a YAML mapping and expand its environment variables.

    Messages call the file a `what`, such as "job", and name `example` as one of its sections.
    """
    file = Location.of(path)
    size = file.info().size
    if size is None:
        raise InputError(f"{file}: the {what} file was not found. Check the path.")
    if size > MAX_BYTES:
        raise InputError(f"{file}: a {what} file may have at most {MAX_BYTES >> 20} MB.")
    text = file.read()
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):  # Check the depth before anything recurses.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH and event.start_mark:
                raise InputError(f"{file} line {event.start_mark.line + 1}: nested more than {MAX_DEPTH} deep.")
        lines = _key_lines(file, yaml.compose(text, yaml.SafeLoader))
        content = yaml.load(text, _Loader if what == "job" else _NamesLoader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{file}{line}: not valid YAML ({error.problem}).") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{file}: not valid YAML ({str(error).splitlines()[0]}). Save it as UTF-8 text.") from None
    if not isinstance(content, dict) or not content:
        problem = "is not a mapping" if content else "is empty"
        raise InputError(f'{file}: {problem}. A {what} has sections such as "{example}:".')
    return YamlFile(file, _expanded(file, content), lines)


def _key_lines(file: Location, root: yaml.Node | None) -> dict[tuple[str, ...], int]:
    """Return the line of each key. Refuse repeated keys, and aliases that expand without bound."""
    lines: dict[tuple[str, ...], int] = {}
    todo: list[tuple[yaml.Node | None, tuple[str, ...], int]] = [(root, (), 0)]
    for node, path, depth in todo:
        if len(todo) > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{file}: expands to more than {MAX_VALUES:,} values, or more than {MAX_DEPTH} deep.")
        if isinstance(node, yaml.SequenceNode):
            todo += [(item, path, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                line = key.start_mark.line + 1
                if (name := _key_text(key)) in seen:
                    raise InputError(f'{file} line {line}: "{name}" is given twice. Keep one.')
                seen.add(name)
                lines.setdefault((*path, name), line)
                todo.append((value, (*path, name), depth + 1))
    return lines


def _expanded(file: Location, value: Any) -> Any:
    def variable(match: re.Match[str]) -> str:
        if (found := os.environ.get(match[1]) or match[2]) is None:
            raise InputError(f"{file}: uses the environment variable {match[1]}, which is not set.")
        return os.path.abspath(found) if match[1] in os.environ and os.path.exists(found) else found

    if isinstance(value, dict):
        return {key: _expanded(file, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(file, item) for item in value]
    if isinstance(value, date):  # YAML reads a name such as 2024-05-01 as a date.
        return str(value)
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
