"""The `distgp` command. Each verb's flags and help are made from the signature and docstring of its `api` function."""

import gc
import inspect
import json
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
import yaml

from distgp import __version__, api
from distgp.allocator import reuse_freed_memory
from distgp.errors import DistgpError, InputError
from distgp.io.location import Location
from distgp.log import logger
from distgp.signals import ending_on_sigterm
from distgp.stages import load_stage

VERBS = (
    "run",
    "schema",
    "shard",
    "pretrain",
    "meta",
    "tune",
    "predict",
    "suggest",
    "embed",
    "serve",
    "report",
    "info",
    "cache",
    "doctor",
)
#: Flags that may be repeated. The rows of these tables are concatenated, and so are the entries of `shard`'s lists.
TABLE_FLAGS = ("edges", "nodes", "graphs", "features", "labels", "texts", "items", "population", "classes")
SHARD_LISTS = ("hold_out", "label", "feature_columns", "ignore", "types")
#: The number of new objects after which `predict` searches for garbage.
YOUNG_OBJECTS = 200_000


def _explanations(documented: object) -> dict[str, str]:
    """Return the indented "name: text" entries of an object's docstring, by name."""
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(documented) or "", re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def _flag(verb: str, argument: inspect.Parameter, explanation: str | None) -> inspect.Parameter:
    """Return the Typer parameter for one argument of a verb's function.

    Its value stays text, and is None if the flag is absent. The function converts it and supplies the default.
    """
    name = argument.name.replace("_", "-")
    # A command cannot return a table, so it always needs the file.
    required = argument.default is argument.empty or (name == "out" and verb in ("predict", "suggest", "embed"))
    has_default = not required and argument.default is not None and argument.default is not False
    shown: dict[str, Any] = {"help": explanation, "show_default": str(argument.default) if has_default else False}
    kind: Any = str if argument.kind is not argument.KEYWORD_ONLY and name not in ("stores", "paths") else list[str]
    if argument.kind is not argument.KEYWORD_ONLY:
        option = typer.Argument(**shown)
    elif argument.annotation in (bool, bool | None):
        kind = bool
        option = typer.Option(f"--{name}" if argument.default is False else f"--{name}/--no-{name}", **shown)
    else:
        option = typer.Option(f"--{name}", metavar="KEY=VALUE" if name == "set" else "VALUE", **shown)
    if required:
        return argument.replace(kind=argument.KEYWORD_ONLY, default=argument.empty, annotation=Annotated[kind, option])
    return argument.replace(default=None, annotation=Annotated[kind | None, option])


def _assignment(pair: str) -> tuple[str, Any]:
    try:
        key, text = pair.split("=", 1)
        return key.strip(), yaml.safe_load(text)
    except (ValueError, yaml.YAMLError, RecursionError):
        raise InputError(f'--set {pair[:80]}: write it as KEY=VALUE, such as "lr=0.01".') from None


def _value(verb: str, name: str, given: Any) -> Any:
    """Return a flag's value. The values of a repeated flag are joined where that makes sense, or else refused."""
    if not isinstance(given, list) or name in ("stores", "paths", "task", "set"):
        return given
    first, *others = dict.fromkeys(given)
    if not others:
        return first
    if name in TABLE_FLAGS:
        return [Location.of(path) for path in (first, *others)]
    if name in SHARD_LISTS and verb == "shard":
        return ",".join([first, *others])
    raise _given_twice(f"--{name.replace('_', '-')}", first, others[0])


def _given_twice(what: str, first: object, second: object) -> InputError:
    return InputError(f"{what} is given twice, as {first} and as {second}. Keep one of them.")


def _assignments(pairs: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    """Parse the KEY=VALUE pairs of `--set`, and refuse any that contradicts another pair or a flag."""
    found: dict[str, Any] = {}
    for key, value in map(_assignment, pairs):
        earlier = found.get(key, flags.get(key.replace("-", "_"), value))
        if str(earlier) != str(value):
            raise _given_twice(key, earlier, value)
        found[key] = value
    return found


def _refuse_opposites(arguments: list[str]) -> None:
    for word in arguments:
        if word.startswith("--no-") and (opposite := word.replace("--no-", "--", 1)) in arguments:
            raise InputError(f"{opposite} and {word} are both given. Keep one of them.")


def _load(verb: str) -> None:
    """Import a verb's code, and keep the garbage collector away from the objects that this creates.

    The imports leave a million objects and no garbage. Searching them for cycles, then and at exit, takes a second.
    """
    loaded = len(sys.modules)
    gc.disable()
    load_stage(verb)
    if len(sys.modules) > loaded:
        gc.freeze()
    if verb == "predict":  # Thousands of prompts are as many objects again, and no garbage either.
        gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()


def _command(verb: str) -> Callable[..., None]:
    """Return the function that Typer calls for a verb."""
    function = getattr(api, verb)

    def command(**flags: Any) -> None:
        given = {name: _value(verb, name, value) for name, value in flags.items() if value not in (None, [])}
        _load(verb)
        result = function(**given | {"set": _assignments(given.get("set", []), given)})
        if given.get("json"):
            print(json.dumps(result, indent=1))
        elif verb in ("info", "cache"):
            _print_info(result)
        elif verb == "doctor":
            _print_checks(result)

    arguments = dict(inspect.signature(function).parameters)
    for name in ("options", "more_stores") if "workers" in arguments else ("options", "set"):
        arguments.pop(name, None)
    explanations = _explanations(api) | _explanations(function)
    flags = [_flag(verb, argument, explanations.get(name)) for name, argument in arguments.items()]
    command.__dict__["__signature__"] = inspect.Signature(flags)
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    command.__doc__ = (function.__doc__ or "").partition("\n")[0]
    return command


def _print_info(described: dict[str, Any]) -> None:
    for name, value in described.items():
        if value in (None, "", [], {}):
            continue
        lines = value if isinstance(value, list) and isinstance(value[0], str | dict) else [value]
        if name == "summary":
            lines = [f"{metric} {spread['mean']:.4f} ± {spread['std']:.4f}" for metric, spread in value.items()]
        print(f"{name.replace('_', ' '):<18}" + f"\n{'':<18}".join(map(_as_text, lines)))


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_as_text(item)}" for name, item in value.items() if item is not None)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _print_checks(checks: list[dict[str, Any]]) -> None:
    """Print the results of `doctor`. An optional part may be missing, but a broken one fails the command."""
    for check in checks:
        print(f"{check['name']:<15}{check['status']:<9}{check['detail']}")
        if "install" in check:
            print(f"{'':<24}{check['install']}")
    if broken := [check["name"] for check in checks if check["status"] == "broken"]:
        raise DistgpError(f"{' and '.join(broken)}: installed, but not working. See the line to run above.")


def _version(asked: bool) -> None:
    if asked:
        print(f"distgp {__version__}")
        raise typer.Exit


def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Distributed graph pretraining and prompt tuning: shard, pretrain, tune, predict."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command. Its exit status is 0 on success, 2 for bad input or settings, and 1 for any other failure."""
    app = typer.Typer(
        callback=_about,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for verb in VERBS:
        app.command(verb)(_command(verb))
    reuse_freed_memory()
    try:
        _refuse_opposites(sys.argv[1:] if arguments is None else arguments)
        with ending_on_sigterm():
            app(arguments, prog_name="distgp")
    except (DistgpError, OSError) as error:
        logger.error(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
