"""One run of `shard`, from its input to a store."""

from functools import partial

from distgp.executor import Executor
from distgp.formats.manifest import Manifest
from distgp.ingest.build.builder import build_store
from distgp.ingest.like import check_like
from distgp.ingest.sources.choose import open_source
from distgp.ingest.staged import StoreOptions
from distgp.ingest.steps import StepRunner, StepWorker
from distgp.io.output import Output
from distgp.log import counted, log_notes, logger
from distgp.runner import FolderRunner
from distgp.settings import ShardSettings
from distgp.store.reader import Store


class ShardRunner(FolderRunner[str]):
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
        self.marks_held_out = bool(tables) or settings.hold_out_after is not None
        self.like = Store.open(settings.like) if settings.like else None
        earlier = self.like.manifest if self.like else None
        self.source = open_source(settings.model_copy(update={"hold_out": tables}), self.options, earlier)
        self.identity = self.source.identity | self.options.model_dump()
        if earlier:
            self.identity["like"] = earlier.fingerprint
        self.large = self.source.large
        if not self.source.embeds:  # only text has a use for a GPU
            self.settings = settings.model_copy(update={"device": "cpu"})

    def run(self, output: Output, executor: Executor) -> str:
        executor.check_shared(output.scratch)
        for file in {file.parent: file for file in self.source.files}.values():  # one of each folder
            executor.check_readable(file)
        if output.resumed:
            logger.info(f"Resuming the unfinished store {self.target}.")
        with executor.actors(partial(StepWorker, output.scratch, self.memory, executor.device), "run") as map_calls:
            steps = StepRunner(StepWorker(output.scratch, self.memory), map_calls)
            graph = self.source.stage(steps)
            if self.like:
                check_like(graph, self.like.manifest, str(self.like.location))
            manifest = build_store(steps, output, graph, self.options, self.marks_held_out, self.overlap)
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
