"""Check the settings of `tune` and `meta`, and resolve their options. No data is read."""

from collections.abc import Mapping, Sequence
from typing import Any

from distgp.config import Config, resolve_settings, split_options
from distgp.errors import InputError
from distgp.settings import MetaSettings, TuneSettings
from distgp.tasks.drawn import DrawConfig
from distgp.tasks.episodes import EpisodeConfig
from distgp.tuning.maml import MamlConfig
from distgp.tuning.methods import TUNERS
from distgp.tuning.methods.input_prompt import InputPrompt

#: MAML's outer rates under a preset. Every preset is the paper's, so these are the paper's too.
PAPER_OUTER_RATES = {"outer_lr": 0.001, "outer_head_lr": 0.001}
#: MAML's outer rate for a method that starts as the floor. Its tokens start near zero, and have far to grow.
FLOOR_OUTER_RATES = {"outer_lr": 0.03}
_NOT_WITH_QUESTIONS = ("labels", "classes", "links", "level", "population", "multi_label", "regression", "update")


def tune_options(
    settings: TuneSettings, method: str, from_start: Mapping[str, Any], as_floor: bool = True
) -> tuple[dict[str, Any], DrawConfig]:
    """Return the method's options in full, and the settings of drawn tasks.

    Args:
        settings: The user's settings.
        method: The tuning method, which a start may have chosen.
        from_start: The options with which the start was learned, if there is one.
        as_floor: If false, the defaults are those of format version 1.
    """
    own, drawing = _resolve(settings, method, "tune", [DrawConfig], as_floor=as_floor, start=from_start)
    return own, drawing


def _resolve(
    settings: TuneSettings | MetaSettings, method: str, verb: str, others: Sequence[type[Config]] = (), **layers: Any
) -> list[Any]:
    """Call `resolve_settings`, and return the method's own options as JSON values."""
    given = {"preset": settings.preset, **settings.options}
    own, *rest = resolve_settings(TUNERS[method], given, verb, others, also=settings.names(), **layers)
    return [own.model_dump(mode="json"), *rest]


def check_tune(settings: TuneSettings) -> None:
    """Refuse settings of `tune` that are wrong whatever the data."""
    if settings.classes is not None and (
        settings.multi_label or settings.regression or settings.level not in (None, "node")
    ):
        raise InputError(
            "tune: --classes defines classes of nodes. Leave out --multi-label, --regression and --level. For labels "
            "that do not exclude each other, give each a task of its own."
        )
    for name in () if settings.questions is None else _NOT_WITH_QUESTIONS:
        if getattr(settings, name) is not None and getattr(settings, name) is not False:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"tune: --questions builds its tasks and labels afresh from the store. Leave out {flag}.")
    if settings.update:
        _check_update(settings)
        return
    if settings.links:
        _check_links(settings)
        return
    if settings.multi_label and settings.labels is None:
        raise InputError("tune: --multi-label says how to read --labels FILE. Give that too.")
    if settings.start is None or settings.method != "auto":  # else only the start says whose options they are
        tune_options(settings, settings.method, {})
    has_table = any(given is not None for given in (settings.labels, settings.classes, settings.questions))
    if has_table == (settings.shots is not None) or (has_table and settings.tasks):
        raise InputError(
            "tune: give either --labels FILE, or --shots K with --tasks N, or --classes FILE, or --questions FILE, or "
            "--links."
        )
    if settings.model is None and TUNERS[settings.method].NEEDS_MODEL:
        raise InputError(f"tune: {settings.method} needs --model. Make one with `distgp pretrain`.")


def _check_update(settings: TuneSettings) -> None:
    if settings.labels is None and settings.classes is None:
        raise InputError("tune: --update needs the new or corrected labels as --labels FILE, or new --classes.")
    for name in ("shots", "tasks", "links", "overwrite"):
        if getattr(settings, name):
            raise InputError(f"tune: --update and --{name} cannot be combined. Give one of them.")


def _check_links(settings: TuneSettings) -> None:
    for name in (
        "labels",
        "classes",
        "shots",
        "tasks",
        "start",
        "preset",
        "prevalence",
        "population",
        "multi_label",
        "regression",
    ):
        if getattr(settings, name) is not None and getattr(settings, name) is not False:
            raise InputError(f"tune: --links learns from the store's own edges. Leave out --{name.replace('_', '-')}.")
    if settings.method != "auto" or settings.level not in (None, "edge"):
        raise InputError(
            "tune: --links has a method and a level of its own. Leave out --method and --level; or for another "
            "method, shard with --hold-out and tune with --shots K --set target=link."
        )
    split_options(settings.options, (), "tune", settings.names())


def check_meta(settings: MetaSettings) -> None:
    """Refuse settings of `meta` that are wrong whatever the data."""
    if settings.method == "auto":
        history_options(settings)
    else:
        meta_options(settings)


def history_options(settings: MetaSettings) -> dict[str, Any]:
    """Return the options of `meta --method auto` in full. Tuning from its start takes them over."""
    if settings.labels is None:
        raise InputError("meta: auto learns from earlier tasks. Give their table as --labels FILE.")
    return _resolve(settings, settings.method, "meta")[0]


def meta_options(settings: MetaSettings, as_floor: bool = True) -> tuple[dict[str, Any], MamlConfig, EpisodeConfig]:
    """Return the method's options in full, and the settings of MAML and of its episodes.

    If `as_floor` is false, the defaults are those of format version 1.
    """
    kind = TUNERS[settings.method]
    if not issubclass(kind, InputPrompt):
        raise InputError(
            f'meta: "method" {settings.method} has no start to learn. Use auto, all-in-one, gpf or gpf-plus.'
        )
    rates = {}
    if settings.preset:
        rates = PAPER_OUTER_RATES
    elif as_floor and kind.PLAIN:
        rates = FLOOR_OUTER_RATES
    others = (MamlConfig, EpisodeConfig)
    own, maml, episodes = _resolve(settings, settings.method, "meta", others, as_floor=as_floor, defaults=[rates])
    return own, maml, episodes
