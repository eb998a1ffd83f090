"""What a run of `tune` is to do: its tasks, its method and its model, read from the user's settings and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distgp.errors import InputError
from distgp.formats.manifest import Label, Level
from distgp.formats.prompts import LINKS, GivenModel, LabelReading
from distgp.nn.model import Model
from distgp.settings import TuneSettings
from distgp.store.reader import Store
from distgp.tables.delimited import Hints
from distgp.tasks.classes import check_has_text, read_classes
from distgp.tasks.drawn import DrawConfig, DrawnTasks
from distgp.tasks.ids import Ids
from distgp.tasks.items import Items
from distgp.tasks.label_table import NO_EARLIER_LABELS, EarlierLabels
from distgp.tasks.links import LinkTasks, wants_links
from distgp.tasks.population import read_population
from distgp.tasks.questions import QuestionTasks
from distgp.tasks.source import TaskSource
from distgp.tasks.table import TableTasks
from distgp.tuning.calibration import Prevalence, read_prevalences
from distgp.tuning.links.tuner import OwnLinks
from distgp.tuning.options import tune_options
from distgp.tuning.start import Start

DEFAULT_TASKS = 10


@dataclass(frozen=True)
class TuningJob:
    """What a run tunes, and with what. It comes from the user's settings, and from any prompts that it updates."""

    method: str
    options: dict[str, Any]
    seed: int
    source: TaskSource
    prevalences: Mapping[Label, Prevalence] = field(default_factory=dict)
    #: The model, or None for a method that was given none.
    model: Model | None = None
    start: Start | None = None
    #: How the labels table was read, or None if the tasks did not come from one.
    reading: LabelReading | None = None
    #: The user's model, if `model` was already pretrained again in its place.
    given_model: GivenModel | None = None
    #: The indices of the tasks to refit, in an update that keeps the other tasks' prompts.
    changed: set[int] | None = None

    @staticmethod
    def of(settings: TuneSettings) -> "TuningJob":
        """Read and check the store, the model, the start and the labels that the settings name."""
        store = Store.open(settings.store)
        if settings.links:
            links = OwnLinks(store)
            if settings.model:
                links.notes.append("--links does not read the model, which has seen the edges that it learns from.")
            return TuningJob(LINKS, {}, settings.seed, links)
        model = Model.load_for(settings.model, store) if settings.model else None
        start = Start.load(settings.start, model.description if model else None) if settings.start else None
        method = start.method if start else settings.method
        if settings.method not in ("auto", method):
            raise InputError(
                f"{settings.start} is a start for {method}, not for {settings.method}. Leave out --method."
            )
        options, drawing = tune_options(settings, method, start.options if start else {})
        if settings.shots is not None:
            source: TaskSource = _drawn_tasks(settings, store, settings.shots, drawing)
            reading = None
        elif settings.questions is not None:
            source, reading = QuestionTasks(settings.questions, store), None
        else:
            how = (settings.level, settings.skip_unknown, settings.regression, settings.multi_label)
            source = table = TableTasks(
                settings.labels, store, *how, Hints.of(settings, "labels"), with_classes(settings, store)
            )
            table.confine(listed_items(settings, table))
            reading = LabelReading(
                regression=settings.regression,
                multi_label=settings.multi_label,
                prevalence=settings.prevalence if isinstance(settings.prevalence, float) else None,
                start=start.fingerprint if start else None,
                population=table.shared_population.name if table.shared_population else None,
            )
        prevalences = read_prevalences(settings.prevalence, source, settings.encoding)
        return TuningJob(method, options, settings.seed, source, prevalences, model, start, reading)


def with_classes(settings: TuneSettings, store: Store, saved: EarlierLabels = NO_EARLIER_LABELS) -> EarlierLabels:
    """Return the `saved` labels together with the tasks that `--classes` defines."""
    if settings.classes is None:
        return saved
    check_has_text(store.manifest, store.location)
    return saved.with_classes(read_classes(settings.classes, Hints.of(settings, "classes")))


def listed_items(settings: TuneSettings, source: TableTasks) -> dict[str | None, Items]:
    """Return the items that `--population` lists for the source's tasks, as `read_population` does."""
    if settings.population is None:
        return {}
    ids = Ids(source.population.store, source.level, source.tables)
    hints = Hints.of(settings, "population")
    return read_population(settings.population, ids, source.names, source.timed, hints, settings.skip_unknown)


def _drawn_tasks(settings: TuneSettings, store: Store, shots: int, drawing: DrawConfig) -> TaskSource:
    def listed(level: Level) -> Items:
        hints = Hints.of(settings, "population")
        return read_population(settings.population, Ids(store, level), [], False, hints, settings.skip_unknown)[None]

    kind = LinkTasks if wants_links(store, settings.level, drawing.target) else DrawnTasks
    draw = (shots, settings.tasks or DEFAULT_TASKS, drawing, settings.seed, settings.regression)
    return kind(store, settings.level, *draw, None if settings.population is None else listed)
