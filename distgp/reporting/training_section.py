"""The report on a model or a meta-learned start: its curves, its settings, and where its time went."""

import statistics
from collections.abc import Mapping, Sequence

from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.blocks import Block, Note, Picture, Section, Table, Tiles, duration, listing, written
from distgp.store.records import ModelRecord, StartRecord
from distgp.tuning.scores import shown, title

Lines = Sequence[Mapping[str, float]]

#: What methods log besides their loss, and how to read it.
OWN_CURVES = {
    "drop_ratio": ("Drop ratio", "The share of edges that the learned augmenter drops. Near 0 or 1 it has collapsed."),
    "code_usage": ("Code usage", "The share of the vocabulary that is in use."),
    "perplexity": ("Code perplexity", "How many codes, used equally, would spread as widely as these do."),
}
#: Curves of other values share one chart, up to this many.
MAX_CURVES = 8


def _curves(lines: Lines, names: Sequence[str]) -> dict[str, tuple[list[float], list[float]]]:
    logged = {name: [line for line in lines if name in line] for name in names}
    return {title(name): ([x["step"] for x in own], [x[name] for x in own]) for name, own in logged.items()}


def curve_pictures(lines: Lines) -> list[Block]:
    """Loss, throughput, the method's own values, and whatever else was logged."""
    names = [name for name in dict.fromkeys(n for line in lines for n in line) if not name.startswith("seconds_")]
    pictures: list[Block] = []
    if "loss" in names:
        curve = charts.curves(_curves(lines, ["loss"]), "loss")
        pictures.append(
            Picture(
                "Loss", curve, "Over the global batch. Long curves are smoothed, with the logged values faint behind."
            )
        )
    if "steps_per_second" in names:
        curve = charts.curves(_curves(lines, ["steps_per_second"]), "steps a second", from_zero=True)
        pictures.append(Picture("Throughput", curve, "Steps over the whole global batch, by the wall clock."))
    for name, (heading, caption) in OWN_CURVES.items():
        if name in names:
            curve = charts.curves(_curves(lines, [name]), title(name), from_zero=True)
            pictures.append(Picture(heading, curve, caption))
    if others := [name for name in names if name not in {"step", "loss", "steps_per_second", *OWN_CURVES}][:MAX_CURVES]:
        curve = charts.curves(_curves(lines, others), title(others[0]) if len(others) == 1 else "value")
        pictures.append(Picture("Also logged", curve, "The method's further values, such as the terms of its loss."))
    return pictures


def time_picture(heading: str, seconds: Mapping[str, float], caption: str) -> list[Block]:
    if not (total := sum(seconds.values())):
        return []
    texts = [f"{duration(spent)} ({spent / total:.0%})" for spent in seconds.values()]
    return [Picture(heading, charts.bars(list(seconds), list(seconds.values()), texts), caption)]


def pretraining_section(record: ModelRecord, lines: Lines, pictures: Sequence[Block]) -> Section:
    """`pictures` are those that come from the model's weights."""
    tiles = {"steps": written(record.schedule.get("steps")), "batch size": written(record.schedule.get("batch_size"))}
    if lines and "loss" in lines[-1]:
        tiles["final loss"] = written(lines[-1]["loss"])
    if rates := [line["steps_per_second"] for line in lines if "steps_per_second" in line]:
        tiles["steps a second, median"] = f"{statistics.median(rates):,.1f}"
    tiles["training time"] = duration(sum(record.seconds.values()))
    caption = "The first worker's time drawing batches, getting their features, computing and waiting for the others."
    missing = "No curves: metrics.jsonl is missing or empty." if record.seconds else "The encoder is untrained."
    inputs = {"fanout": record.fanout, "svd": record.svd or "off", "inputs": record.inputs}
    blocks = [
        Tiles(tiles),
        *(curve_pictures(lines) or [Note(missing)]),
        *time_picture("Where the time went", record.seconds, caption),
        *pictures,
        listing("Settings", record.options, record.encoder, inputs, record.schedule),
    ]
    encoder = f"{record.encoder.get('encoder')}, {len(record.fanout)} × {record.encoder.get('hidden')}"
    sources = written([store.source or store.path for store in record.stores])
    workers = counted(record.workers, f"{record.device} worker")
    return Section("Pretraining", f"{record.method} · {encoder} · {workers} · {sources}", blocks)


def meta_section(record: StartRecord, lines: Lines) -> Section:
    rows = [[title(name), shown(name, spread)] for name, spread in record.summary.items()]
    table = [Table("", ["", "mean ± standard deviation"], rows)] if rows else []
    blocks = [*table, *curve_pictures(lines), listing("Settings", record.options, record.schedule)]
    return Section("Meta-learning", f"a start for {record.method}", blocks)
