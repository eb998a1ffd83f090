"""The report on a model or a meta-learned start: its curves, its settings, and where its time went."""

import statistics
from collections.abc import Mapping, Sequence

from distgp.formats.prompts import StartRecord
from distgp.formats.records import ModelRecord
from distgp.io.tensors import Tensors
from distgp.log import counted
from distgp.reporting import charts
from distgp.reporting.page import Element, HtmlTable, Listing, Note, Picture, Section, Tiles, formatted
from distgp.tuning.scores import shown, title

Lines = Sequence[Mapping[str, float]]

#: Logged values that get a chart of their own: its title, and how to read it.
OWN_CHARTS = {
    "loss": ("Loss", "Over the global batch. Long curves are smoothed, with the logged values faint behind."),
    "steps_per_second": ("Throughput", "Steps over the whole global batch, by the wall clock."),
    "drop_ratio": ("Drop ratio", "The share of edges that the learned augmenter drops. Near 0 or 1 it has collapsed."),
    "cluster_accuracy": (
        "Cluster accuracy",
        "Few-shot accuracy on clusters of the starting embeddings. The model is the last step near its best.",
    ),
    "code_usage": ("Code usage", "The share of the vocabulary that is in use."),
    "perplexity": ("Code perplexity", "How many codes, used equally, would spread as widely as these do."),
}
#: Curves of other values share one chart, up to this many.
MAX_CURVES = 8


def _curves(lines: Lines, names: Sequence[str]) -> dict[str, list[tuple[float, float]]]:
    return {title(name): [(line["step"], line[name]) for line in lines if name in line] for name in names}


def curve_pictures(lines: Lines) -> list[Element]:
    """Loss, throughput, the method's own values, and whatever else was logged."""
    names = [name for name in dict.fromkeys(n for line in lines for n in line) if not name.startswith("seconds_")]
    pictures: list[Element] = []
    for name, (heading, caption) in OWN_CHARTS.items():
        if name in names:
            label = "steps a second" if name == "steps_per_second" else title(name)
            image = charts.curves(_curves(lines, [name]), label, from_zero=name != "loss")
            pictures.append(Picture(heading, image, caption))
    if others := [name for name in names if name not in {"step", *OWN_CHARTS}][:MAX_CURVES]:
        image = charts.curves(_curves(lines, others), title(others[0]) if len(others) == 1 else "value")
        pictures.append(Picture("Also logged", image, "The method's further values, such as the terms of its loss."))
    return pictures


def duration(seconds: float) -> str:
    if seconds < 2 * 60:
        return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"


def time_picture(heading: str, seconds: Mapping[str, float], caption: str) -> list[Element]:
    if not (total := sum(seconds.values())):
        return []
    texts = [f"{duration(spent)} ({spent / total:.0%})" for spent in seconds.values()]
    return [Picture(heading, charts.bars(list(seconds), list(seconds.values()), texts), caption)]


def model_pictures(tensors: Tensors) -> list[Element]:
    """GFT's vocabulary: how often each code was chosen."""
    counts = next((tensor for name, tensor in tensors.items() if name.endswith("code_counts")), None)
    if counts is None or not counts.sum() > 0:
        return []
    heads = counts.reshape(-1, counts.shape[-1]).double()
    shares = (heads / heads.sum(1, keepdim=True).clamp(min=1e-12)).sort(descending=True).values
    series = {f"head {number}": row.tolist() for number, row in enumerate(shares[: len(charts.COLOURS)])}
    image = charts.grouped_bars(series, "code, commonest first", "share of choices", shares=True)
    caption = f"{int((heads > 0).sum()):,} of {counted(heads.numel(), 'code')} were chosen."
    return [Picture("Vocabulary", image, caption)]


def pretraining_section(record: ModelRecord, lines: Lines, pictures: Sequence[Element]) -> Section:
    """`pictures` are those that come from the model's weights."""
    tiles = {title(name): formatted(record.schedule.get(name)) for name in ("steps", "batch_size")}
    if lines and "loss" in lines[-1]:
        tiles["final loss"] = formatted(lines[-1]["loss"])
    if rates := [line["steps_per_second"] for line in lines if "steps_per_second" in line]:
        tiles["steps a second, median"] = f"{statistics.median(rates):,.1f}"
    tiles["training time"] = duration(sum(record.seconds.values()))
    caption = "The first worker's time drawing batches, getting their features, computing and waiting for the others."
    missing = "No curves: metrics.jsonl is missing or empty." if record.seconds else "The encoder is untrained."
    inputs = {"fanout": record.fanout, "svd": record.svd or "off", "inputs": record.inputs}
    elements = [
        Tiles(tiles),
        *(curve_pictures(lines) or [Note(missing)]),
        *time_picture("Where the time went", record.seconds, caption),
        *pictures,
        Listing(record.options | record.encoder | inputs | record.schedule),
    ]
    encoder = f"{record.encoder.get('encoder')}, {len(record.fanout)} × {record.encoder.get('hidden')}"
    sources = formatted([store.source or store.path for store in record.stores])
    workers = counted(record.workers, f"{record.device} worker")
    return Section("Pretraining", f"{record.method} · {encoder} · {workers} · {sources}", elements)


def meta_section(record: StartRecord, lines: Lines) -> Section:
    rows = [[title(name), shown(name, spread)] for name, spread in record.summary.items()]
    table = [HtmlTable("", ["", "mean ± standard deviation"], rows)] if rows else []
    elements = [*table, *curve_pictures(lines), Listing(record.options | record.schedule)]
    return Section("Meta-learning", f"a start for {record.method}", elements)
