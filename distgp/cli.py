"""The `distgp` command. Each verb's flags are the fields of its `Settings`."""

import inspect
import signal
import sys
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer
import yaml
from pydantic.fields import FieldInfo

from distgp import __version__
from distgp.errors import DistgpError, InputError
from distgp.log import logger
from distgp.stages import VERBS, stage

_SET = typer.Option("--set", metavar="KEY=VALUE", help="Any further setting, such as a method's own. Repeatable.")


def _parameter(settings: Any, name: str, field: FieldInfo) -> inspect.Parameter:
    """Values stay text, and None when not given: converting and defaulting are the settings' job."""
    required = field.is_required() or name in settings.FLAGS_REQUIRED
    flag, kinds = name.replace("_", "-"), (field.annotation, *typing.get_args(field.annotation))
    default = None if required else field.get_default(call_default_factory=True)
    described: dict[str, Any] = {
        "help": field.description,
        "show_default": str(default) if default or (default == 0 and bool not in kinds) else False,
    }
    kind: Any = str
    if name in settings.POSITIONAL:
        kind, info = list[str] if name == "stores" else str, typer.Argument(**described)
    elif set(kinds[1:] or kinds) <= {bool, type(None)}:
        kind, info = bool, typer.Option(f"--{flag}" if default is False else f"--{flag}/--no-{flag}", **described)
    else:
        info = typer.Option(f"--{flag}", metavar="VALUE", **described)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if required else None,
        annotation=Annotated[kind if required else kind | None, info],
    )


def _assignments(pairs: list[str]) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        try:
            if not equals:
                raise yaml.YAMLError
            values[key.strip()] = yaml.safe_load(text)
        except (yaml.YAMLError, RecursionError):
            raise InputError(f'--set {pair[:80]}: write it as KEY=VALUE, such as "lr=0.01".') from None
    return values


def _command(verb: str) -> Callable[..., None]:
    module = stage(verb)
    settings = module.Settings

    def command(**flags: Any) -> None:
        given = {name: value for name, value in flags.items() if value is not None and value != []}
        checked = settings.gather(given | {"set": _assignments(given.get("set", []))}, verb)
        result = module.execute(checked)
        if hasattr(module, "show"):
            module.show(result, checked)

    own_first = sorted(settings.model_fields.items(), key=lambda entry: entry[0] not in settings.__annotations__)
    parameters = [_parameter(settings, field.alias or name, field) for name, field in own_first if name != "options"]
    if "workers" in settings.model_fields or "options" in settings.model_fields:
        parameters.append(
            inspect.Parameter(
                "set", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, _SET]
            )
        )
    command.__dict__["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = module.execute.__doc__.split(" Returns")[0]
    return command


def _version(asked: bool) -> None:
    if asked:
        print(f"distgp {__version__}")
        raise typer.Exit


def _about(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Distributed graph pretraining and prompt tuning: shard, pretrain, tune, predict."""


def main(arguments: list[str] | None = None) -> None:
    """Exit 0 on success, 2 for bad input or settings, 1 for anything else."""
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(
        callback=_about,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for verb in arguments[:1] if arguments and arguments[0] in VERBS else VERBS:
        app.command(verb)(_command(verb))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    try:
        app(arguments, prog_name="distgp")
    except (DistgpError, OSError) as error:
        logger.info(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
