"""One run of `shard`, which makes a new store or appends to an existing one."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from distgp.errors import InputError
from distgp.executor import Executor
from distgp.formats.manifest import SEGMENTS, Manifest
from distgp.ingest.append.edges import write_segment
from distgp.ingest.append.fit import LabelMap, Overlap, check_fits
from distgp.ingest.append.placing import INTERNAL_IDS, place_nodes
from distgp.ingest.builder import build_store
from distgp.ingest.inputs import IngestedFiles
from distgp.ingest.layout import MIRRORED_NOTE, route
from distgp.ingest.like import ShardJob, check_like
from distgp.ingest.sources.choose import open_source
from distgp.ingest.steps import StagedGraph, StoreOptions
from distgp.io.location import Location
from distgp.io.output import Output, amending
from distgp.log import counted, log_notes, logger
from distgp.runner import FolderRunner, Runner
from distgp.settings import ShardSettings
from distgp.store.reader import Store

#: The beginnings of the notes that are worth showing again with each append.
_NOTABLE = ("Warning: ", "Skipped ", "Dropped ", "Table ")


class ShardRunner(FolderRunner[str]):
    """Makes a new store."""

    RECORD = Manifest

    def __init__(self, settings: ShardSettings) -> None:
        super().__init__(settings)
        self.overlap = settings.overlap
        self.memory = int(settings.memory)
        fraction = settings.hold_out if isinstance(settings.hold_out, float) else 0.0
        tables = None if fraction else settings.hold_out
        self.options = StoreOptions(
            hold_out=fraction, **settings.model_dump(include={"parts", "partitioner", "dtype", "seed"})
        )
        self.like = Store.open(settings.like) if settings.like else None
        earlier = self.like.manifest if self.like else None
        self.source = open_source(ShardJob(settings, self.options, earlier).with_settings(hold_out=tables))
        self.identity = self.source.identity | self.options.model_dump()
        if earlier:
            self.identity["like"] = earlier.fingerprint
        self.large = self.source.large
        if not self.source.embeds:  # Only embedding text has a use for a GPU.
            self.settings = settings.model_copy(update={"device": "cpu"})

    def run(self, output: Output, executor: Executor) -> str:
        if output.resumed:
            logger.info(f"Resuming the unfinished store {self.target}.")
        with self.source.steps(output, executor, self.memory) as steps:
            graph = self.source.stage(steps)
            if self.like:
                check_like(graph, self.like.manifest, str(self.like.location))
            manifest = build_store(steps, output, graph, self.options, self.overlap)
        log_notes(manifest.notes)
        counts = {"graph": manifest.graphs} if manifest.graphs else {}
        if manifest.tables:
            counts |= {"table": len(manifest.tables), "row": manifest.nodes, "link": sum(manifest.history) // 2}
        else:
            counts |= {"node": manifest.nodes, "edge": manifest.edges, "feature": manifest.node_features.width}
        said = [counted(count, what) for what, count in (counts | {"part": len(manifest.parts)}).items()]
        if span := manifest.time:
            said.append(f"from {span.show(span.first)} to {span.show(span.last)}")
        logger.info(f"Wrote {self.target}: {', '.join(said)}.")
        return self.target.uri


def _tidy(folder: Location) -> None:
    """Remove the segments that the manifest does not list, which killed appends or earlier merges have left."""
    manifest = Manifest.read(folder)
    kept = {*manifest.retired, *(segment.name for segment in manifest.segments)}
    for segment in (folder / SEGMENTS).children():
        if segment.name not in kept:
            segment.delete()
    if not kept:
        (folder / SEGMENTS).delete()


class AppendRunner(Runner[str]):
    """Appends to a store. No existing file changes except the manifest, which is replaced last."""

    def __init__(self, settings: ShardSettings) -> None:
        self.target = Location.of(settings.out)
        if not Manifest.found_in(self.target):
            raise InputError(f"{self.target}: no store here to append to. Make it first, without --append.")
        self.store = store = Store(self.target, Manifest.read(self.target), verifies=False)
        self.overlap = settings.overlap
        self.ingested = IngestedFiles(store.manifest.inputs)
        self.memory = int(settings.memory)
        self.options = StoreOptions(dtype=store.manifest.dtype, seed=settings.seed)
        self.source = open_source(ShardJob(settings, self.options, store.manifest, store))
        self.large = self.source.large
        self.settings = settings if self.source.embeds else settings.model_copy(update={"device": "cpu"})

    @contextmanager
    def open_output(self) -> Iterator[Output]:
        with amending(self.target, self.store.manifest) as output:
            _tidy(self.target)
            try:
                yield output
            finally:
                _tidy(self.target)

    def run(self, output: Output, executor: Executor) -> str:
        store = self.store
        if self.source.is_empty:
            logger.info(f"Appended 0 rows, because the input has none. {self.target} stays as it is.")
            return self.target.uri
        with self.source.steps(output, executor, self.memory) as steps:
            graph = self.source.stage(steps)
            check_fits(graph, store)
            labels = LabelMap.of(graph, store)
            log_notes(note for note in graph.notes if note.startswith(_NOTABLE))
            overlap = self._overlap(graph)
            placement = steps.one(place_nodes, graph, store, overlap)
            graph = route(steps, graph, placement.layout, self.options, INTERNAL_IDS)
            if graph.mirrored and store.manifest.mirrored is False and not (overlap.replaces or overlap.is_repeat):
                raise InputError(
                    f"{graph.source}: holds every edge in both directions with one weight, and the store's edges did "
                    "not, so it is unclear whether such an edge counts once or twice. Give each edge in one row, or "
                    "pass --overlap replace if this is a newer export."
                )
            grown, counts = steps.one(write_segment, graph, store, placement, labels, overlap)
        remembered = {"overlap": overlap.choice, "inputs": self.ingested.with_files(graph.inputs, graph.files)}
        if (manifest := (grown or store.manifest).model_copy(update=remembered)) != store.manifest:
            manifest.write(self.target)
        if graph.mirrored and grown:
            logger.info(MIRRORED_NOTE)
        if repeated := len(set(graph.inputs) & set(store.manifest.inputs)):
            logger.info(f"The store has taken in {counted(repeated, 'file')} with the same rows before.")
        if overlap.choice and not self.overlap:
            logger.info(f"Used --overlap {overlap.choice}, which the store remembers.")
        self._report(store.manifest, grown, counts)
        return self.target.uri

    def _overlap(self, graph: StagedGraph) -> Overlap:
        """Decide whether the input repeats one that the store has ingested, and so must change none of its values.

        A newer export may well return to the values of an older one. So under `replace`, a file is a repeat only if its
        path held the same rows last time, and a table in memory only if `--overlap` is not given again.
        """
        choice = self.overlap or self.store.manifest.overlap
        is_repeat = bool(graph.inputs) and all(content in self.ingested.contents for content in graph.inputs)
        if choice == "add":
            self.ingested.refuse_edited(graph.files)
        elif choice == "replace":
            on_disk = [file for file in graph.files if file.path]
            is_repeat &= all(file.earlier == file.content for file in on_disk) if on_disk else not self.overlap
        return Overlap(graph.source, choice, is_repeat)

    def _report(self, before: Manifest, after: Manifest | None, counts: Counter[str]) -> None:
        item = "graph" if before.graphs else "row" if before.tables else "node"
        skipped = {item: counts["known"], "edge": counts["repeats"]}
        known = [counted(count, what) for what, count in skipped.items() if count]
        if known:
            logger.info(f"Skipped {' and '.join(known)} that the store has already.")
        if counts["changed"]:
            logger.info(f"Changed the values of {counted(counts['changed'], 'stored edge')}.")
        if counts["held"]:
            logger.info(f"Left out {counted(counts['held'], 'edge row')} between the ends of a held-out edge.")
        if after is None:
            logger.info(f"Nothing is new, so {self.target} stays as it is.")
            return
        added = [counted(after.graphs - before.graphs or after.nodes - before.nodes, item)]
        if before.is_relational:
            added.append(counted((sum(after.history) - sum(before.history)) // 2, "link"))
        else:
            added.append(counted(after.edges - before.edges, "edge"))
        logger.info(f"Appended {' and '.join(added)} to {self.target}.")
