"""The public functions. A verb's arguments are also its command's flags, and the keys of its section in a job file.

Bad input raises `InputError`, and any other failure raises `DistgpError`. These arguments mean the same in every verb:

    workers: The number of workers. 1 runs in this process, and more run on Ray. auto uses every GPU, or the cluster at
        `address`; otherwise it starts Ray only if the job is large enough to gain from it.
    address: The Ray cluster to run on. Without it, a private one is started when Ray is needed.
    device: Where to compute: auto, cpu or cuda. auto uses a GPU if there is one.
    placement: Where the graph is held. With local, every host maps the whole store. With sharded, Ray actors hold its
        parts. With sharded-features, they hold everything but the edges. auto chooses by the store's size.
    stall_timeout: The number of seconds after which a silent Ray worker is killed, and its work is retried.
    seed: The seed of every random choice.
    overwrite: Replace an existing output.
    header: Whether text tables start with column names. It is needed only where that cannot be detected.
    encoding: The encoding of text tables that are neither Unicode nor Windows-1252.
    separator: The character between the cells of text tables, or tab, or space. By default it is detected.
    set: Any further settings, such as those of a method. In Python they may also be passed as keywords.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from pandas import DataFrame
from pyarrow import Table

from distgp import settings
from distgp.settings import STALL_TIMEOUT, TEXT_MODEL, Device, Placement
from distgp.stages import load_stage

if TYPE_CHECKING:  # Heavy modules are imported on demand, so that `--help` and `info` load neither torch nor Ray.
    from torch import nn
    from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData

    from distgp.nn.layers import Layer
    from distgp.pretraining.objectives.base import Objective
    from distgp.tuning.base import Tuner

#: A local path, or a URI such as s3://bucket/key.
Path: TypeAlias = str | os.PathLike[str]
#: A table in memory, or one or more files whose rows are concatenated.
TableLike: TypeAlias = Path | Sequence[Path] | DataFrame | Table
Workers: TypeAlias = int | Literal["auto"]
#: A column's name, or its number from 1.
Column: TypeAlias = str | int
#: A task's name, or a label.
Name: TypeAlias = str | int
#: A date, with or without a time of day and a zone; or a number, if the store's times are numbers.
Time: TypeAlias = str | float | date


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return a verb's `locals()` as one mapping, with its extra keywords beside its named arguments."""
    return {name: value for name, value in arguments.items() if name != "options"} | arguments["options"]


def _run(verb: str, settings_class: type[settings.VerbSettings], given: Mapping[str, Any]) -> Any:
    """Validate a verb's arguments, and only then import its code and run it."""
    checked = settings_class.gather(given, verb)
    return load_stage(verb)(checked)


def schema(
    paths: Path | Sequence[Path],
    *,
    out: Path,
    header: bool | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> str:
    """Draft a schema of linked tables, to check and edit before `shard`.

    Returns the schema's path. `help(distgp.api)` explains header, encoding, separator and overwrite. `set` may hold the
    other arguments.

    Args:
        paths: The tables' files, or folders in which each file or subfolder is one table.
        out: The YAML file to write.
    """
    return _run("schema", settings.SchemaSettings, _given(locals()))


def shard(
    *,
    out: Path,
    edges: TableLike | None = None,
    nodes: TableLike | None = None,
    graphs: TableLike | None = None,
    schema: Path | Mapping[str, Any] | None = None,
    like: Path | None = None,
    append: bool = False,
    overlap: Literal["add", "replace"] | None = None,
    dataset: Any = None,
    root: Path | None = None,
    features: Any = None,
    labels: TableLike | None = None,
    texts: TableLike | None = None,
    hold_out: float | TableLike | Sequence[TableLike] | None = None,
    hold_out_after: Time | None = None,
    time_range: str | Sequence[Time] | None = None,
    directed: bool | None = None,
    kinds: str | Sequence[str] | None = None,
    parts: int | None = None,
    partitioner: Literal["stream", "metis"] = "stream",
    memory: str | int = "2GB",
    dtype: Literal["float32", "float16"] = "float32",
    src: Column | None = None,
    dst: Column | None = None,
    id: Column | None = None,
    graph: Column | None = None,
    weight: Column | None = None,
    time: Column | None = None,
    text: Column | None = None,
    smiles: Column | None = None,
    label: Column | Sequence[Column] | None = None,
    feature_columns: Column | Sequence[Column] | None = None,
    ignore: Column | Sequence[Column] | None = None,
    types: str | Mapping[Column, str] | None = None,
    label_type: Literal["auto", "class", "number"] = "auto",
    missing: Literal["error", "mean", "zero"] = "error",
    unknown: Literal["error", "skip", "add"] = "error",
    header: bool | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    text_model: str = TEXT_MODEL,
    workers: Workers = "auto",
    address: str | None = None,
    device: Device = "auto",
    stall_timeout: float = STALL_TIMEOUT,
    seed: int = 0,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> str:
    """Turn tables, a named dataset or a Python graph into a store.

    Returns the store's path. `help(distgp.api)` explains workers, address, device, stall_timeout, seed, overwrite,
    set, header, encoding and separator.

    Args:
        out: The store to write: a folder or an s3:// URI.
        edges: The edge table: a CSV or Parquet file, a folder or a glob.
        nodes: The node table: ids, and any features, labels and text.
        graphs: The graph table of a collection, or a table of SMILES.
        schema: A YAML file that lists linked tables, in place of edges and nodes. In Python it may also be a mapping,
            with DataFrames in place of paths.
        like: An earlier store whose columns and transforms are reused, so that its models and prompts apply.
        append: Add the rows to the store at --out. Its models and prompts then answer for the new rows too.
        overlap: What it means when appended input matches stored edges or rows without a key. add: these are further
            events, so weights add up and rows are added. replace: this is a newer export, so its values win. The
            store remembers the choice.
        dataset: A named dataset in place of tables, such as planetoid:Cora, tu:MUTAG, moleculenet:ESOL, reddit or
            synthetic:small. In Python it may also be a NetworkX graph, or PyG's Data or HeteroData.
        root: The folder that holds the dataset's raw files.
        features: Node features in a file of their own: .npy, .npz, a JSON map, or a table.
        labels: Node labels in a file of their own: a table, or one label per line.
        texts: Node texts in a file of their own: a table, or one text per line.
        hold_out: Edges to keep out of the graph for link tasks: a fraction, or edge files.
        hold_out_after: Keep the edges after this time out of the graph, to score link prediction. It needs --time.
        time_range: The first and the last time that can be real, such as 1990-01-01,2030-01-01. Times outside it count
            as blank. By default, placeholder dates and times that lie far from all others count as blank.
        directed: Keep the edges' directions. Without it, an edge table is read as undirected.
        kinds: The node types of an edge's two ends, such as user,movie. Equal ids are then different nodes.
        parts: The number of parts to split the graph into. Default: one for each 128 MB of data.
        partitioner: How nodes are assigned to parts: stream, or metis, which needs the graph to fit in --memory.
        memory: The memory that each worker may use.
        dtype: How features are stored: float32 or float16.
        src: The column of an edge's source, by name or number.
        dst: The column of an edge's target.
        id: The column of a node's id.
        graph: The column that says which graph a row belongs to.
        weight: The column of an edge's weight.
        time: The column of an edge's time.
        text: The column of text to embed.
        smiles: The column of SMILES in the graph table.
        label: The label columns, one per task. Patterns such as task_* work.
        feature_columns: The columns to use as features. Default: all that qualify.
        ignore: Columns to leave out.
        types: The types of feature columns, in place of those that are guessed, such as zip=category,genres=tags. The
            others are number, date and vector.
        label_type: How labels are read: auto, class, or number, which makes them a regression target.
        missing: What to do with a missing feature value: error refuses it, and mean or zero replaces it.
        unknown: What to do with ids that --nodes lacks, or links to missing rows: error, skip or add.
        text_model: The sentence-transformers model: a hub id or a folder.
    """
    return _run("shard", settings.ShardSettings, _given(locals()))


def pretrain(
    stores: Path | Sequence[Path],
    *more_stores: Path,
    out: Path,
    method: str = "auto",
    preset: str | None = None,
    encoder: str | None = None,
    hidden: int | None = None,
    fanout: str | int | Sequence[int] | None = None,
    svd: int | Literal["auto", "off"] | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    weights: str | Sequence[float] | None = None,
    until: Time | None = None,
    workers: Workers = "auto",
    address: str | None = None,
    device: Device = "auto",
    placement: Placement = "auto",
    stall_timeout: float = STALL_TIMEOUT,
    seed: int = 0,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> str:
    """Train an encoder and find structure vectors on one or more stores, without labels.

    Returns the model's path. Extra keywords are the method's settings, such as `lr` or `structure`.
    `help(distgp.api)` explains workers, address, device, placement, stall_timeout, seed, overwrite and set.

    Args:
        stores: The stores to learn from.
        out: The model's folder. Repeating an interrupted command resumes it.
        method: The objective: auto, graphprompt, adgcl, gft, graphcl, simgrace, dgi, graphmae or edgepred.
        preset: Named settings. paper gives those of the method's paper. For auto, walks contrasts along longer walks.
        encoder: The type of layer: gcn, sage, gin, gat or transformer. Default: the method's.
        hidden: The width of a layer. Default: the method's.
        fanout: The number of neighbours to sample at each hop, with one entry per layer, such as 10,10. -1 takes all.
        svd: The width to which features are projected by SVD, or off. Default: 128, if they are wider.
        batch_size: The number of root nodes, triplets or graphs per step, summed over all workers.
        steps: The number of optimiser steps. 0 saves an untrained encoder, as auto does for collections of graphs and
            for graphs without features.
        weights: Each store's share of the steps, such as 2,1,1. Default: equal.
        until: Learn only from the rows up to this time. It needs a store with times.
    """
    given = _given(locals())
    if given.pop("more_stores"):
        given["stores"] = [stores, *more_stores]
    return _run("pretrain", settings.PretrainSettings, given)


def meta(
    store: Path,
    *,
    model: Path,
    out: Path,
    method: str = "all-in-one",
    preset: str | None = None,
    labels: TableLike | None = None,
    multi_label: bool | None = None,
    steps: int | None = None,
    skip_unknown: bool = False,
    header: bool | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    workers: Workers = "auto",
    address: str | None = None,
    device: Device = "auto",
    placement: Placement = "auto",
    stall_timeout: float = STALL_TIMEOUT,
    seed: int = 0,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> str:
    """Learn a starting point for `tune --start`, from earlier tasks or by MAML over the prompt and its head.

    Returns the start's path. Extra keywords are the settings of the method, of MAML and of the episodes.
    `help(distgp.api)` explains workers, address, device, placement, stall_timeout, seed, overwrite, set, header,
    encoding and separator.

    Args:
        store: The store whose items are labelled.
        model: A pretrained model. Its encoder stays frozen.
        out: The start's folder. Repeating an interrupted command resumes it.
        method: auto learns views from the earlier tasks in --labels. all-in-one, gpf and gpf-plus learn by MAML.
        preset: Named settings. paper gives those of the method's paper.
        labels: A table of labels, as for tune. auto needs one, and the other methods default to the store's labels.
        multi_label: Whether an item may have several labels, as for tune.
        steps: The number of meta-learning steps. MAML's default is 20 passes over its tasks. To set the tuner's own
            steps, use options.steps.
        skip_unknown: Leave out rows whose ids are not in the store.
    """
    return _run("meta", settings.MetaSettings, _given(locals()))


def tune(
    store: Path,
    *,
    out: Path,
    model: Path | None = None,
    method: str | None = None,
    preset: str | None = None,
    start: Path | None = None,
    labels: TableLike | None = None,
    classes: TableLike | Sequence[str] | Mapping[str, str] | None = None,
    questions: Path | Mapping[str, Any] | None = None,
    shots: int | None = None,
    tasks: int | None = None,
    level: Literal["node", "edge", "graph"] | None = None,
    regression: bool | None = None,
    links: bool = False,
    multi_label: bool | None = None,
    prevalence: float | TableLike | None = None,
    population: TableLike | None = None,
    update: bool = False,
    skip_unknown: bool = False,
    header: bool | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    workers: Workers = "auto",
    address: str | None = None,
    device: Device = "auto",
    placement: Placement = "auto",
    stall_timeout: float = STALL_TIMEOUT,
    seed: int | None = None,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> DataFrame:
    """Learn a prompt for each task.

    Returns one row per task, with its scores and whether it is reliable. Extra keywords are the method's settings.
    `help(distgp.api)` explains workers, address, device, placement, stall_timeout, seed, overwrite, set, header,
    encoding and separator.

    Args:
        store: The store whose items are labelled.
        out: The prompts' folder. Repeating an interrupted command resumes it.
        model: A pretrained model. Every method needs one, except floor, baseline and supervised.
        method: The tuning method: auto (the default), graphprompt, all-in-one, gft, gpf, gpf-plus, gppt, linear,
            finetune, supervised, floor or baseline.
        preset: Named settings. paper gives those of the method's paper.
        start: Begin from the result of `distgp meta`, or from earlier prompts.
        labels: A table with the columns task, the item's id and label, and optionally time and split. A task with only
            one class ranks all other items by how similar they are to its labelled ones.
        classes: Define tasks in words, on a store with text: a table with the column label, and optionally task and
            description. It needs no --labels. A task with one row ranks all items. In Python it may also be a list of
            names, or a mapping from names to descriptions.
        questions: Instead of --labels, a YAML file of questions about a timed store, whose labels are built from its
            own history. In Python it may also be a mapping.
        shots: Instead of --labels, draw tasks from the store's own labels, with this many examples per class.
        tasks: The number of tasks to draw with --shots. Default: 10.
        level: What is labelled: node, edge or graph. By default it follows from the labels.
        regression: Whether the labels are numbers to predict. By default they are if they have fractions or look like
            amounts.
        links: Instead of --labels, learn to recommend new links from the store's own edges. It needs no model.
        multi_label: Allow several labels per item, in repeated rows or as a list in one cell. Each becomes a task.
        prevalence: The true share of the positive class (1, true or yes), or a table of task and prevalence.
        population: A table of the items that the tasks are about, with an optional column task. Unlabelled items are
            drawn from it, and predict answers for it. Default: all items; or, if the labels have times, the items that
            are as recently active as the labelled ones were.
        update: Add these new or corrected labels to the prompts at --out, and refit the tasks that they change.
        skip_unknown: Leave out rows whose ids are not in the store.
    """
    given = _given(locals())
    # An update must be able to tell a method or a seed that was left out from one that equals the default.
    stated = {name: value for name, value in given.items() if value is not None or name not in ("method", "seed")}
    return _run("tune", settings.TuneSettings, stated)


def predict(
    prompts: Path,
    *,
    out: Path | None = None,
    store: Path | None = None,
    items: TableLike | None = None,
    task: Name | Sequence[Name] | None = None,
    label: Name | None = None,
    all_classes: bool = False,
    top: int | None = None,
    explain: bool = False,
    skip_unknown: bool = False,
    header: bool | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    workers: Workers = "auto",
    address: str | None = None,
    device: Device = "auto",
    placement: Placement = "auto",
    stall_timeout: float = STALL_TIMEOUT,
    seed: int = 0,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> DataFrame | str:
    """Predict with saved prompts.

    Returns the path of `out`. Without `out`, it returns a DataFrame with the columns task, the item's id, label and
    score, and also rank if `top` is given.
    `help(distgp.api)` explains workers, address, device, placement, stall_timeout, seed, overwrite, set, header,
    encoding and separator.

    Args:
        prompts: The result of `distgp tune`.
        out: A .parquet, .csv or .tsv file.
        store: Another store with the same features. Default: the one that the prompts were tuned on.
        items: A table of the nodes, pairs or graphs to score, with an optional column time. For link prompts it may
            list source nodes alone. Default: all items, as of the store's latest time.
        task: Answer only this task. Repeat the flag for several.
        label: Report the probability of this label for every item, in place of the most likely label.
        all_classes: Write a row for each class, not only for the most likely one.
        top: List this many best unlabelled items for each task and class. For link prompts, list this many best new
            links for each source.
        explain: Add the views and the labelled examples that contributed most to each answer.
        skip_unknown: Leave out rows whose ids are not in the store.
    """
    return _run("predict", settings.PredictSettings, _given(locals()))


def suggest(
    store: Path,
    *,
    model: Path,
    count: int,
    out: Path | None = None,
    prompts: Path | None = None,
    task: Name | Sequence[Name] | None = None,
    workers: Workers = "auto",
    address: str | None = None,
    device: Device = "auto",
    placement: Placement = "auto",
    stall_timeout: float = STALL_TIMEOUT,
    seed: int = 0,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> DataFrame | str:
    """Choose the items to label next, as a labels table to fill in.

    Returns the path of `out`. Without `out`, it returns a DataFrame of the items with empty labels, best first.
    `help(distgp.api)` explains workers, address, device, placement, stall_timeout, seed, overwrite and set.

    Args:
        store: The store whose items are to be labelled.
        model: A pretrained model.
        count: The number of items to suggest. Several tasks share them evenly.
        out: A .csv, .tsv or .parquet file.
        prompts: Pick the items that would teach these prompts' tasks most. Without it, the items cover the store.
        task: The task to suggest for: one of the prompts' tasks, or the name of a new one. Repeat it for several.
    """
    return _run("suggest", settings.SuggestSettings, _given(locals()))


def embed(
    store: Path,
    *,
    model: Path,
    out: Path | None = None,
    level: Literal["node", "graph"] | None = None,
    pooling: Literal["sum", "mean"] = "sum",
    representation: bool = False,
    workers: Workers = "auto",
    address: str | None = None,
    device: Device = "auto",
    placement: Placement = "auto",
    stall_timeout: float = STALL_TIMEOUT,
    seed: int = 0,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> DataFrame | str:
    """Compute the embedding of every node or graph of a store, layer by layer and without sampling.

    Returns the path of `out`. Without `out`, it returns a DataFrame with the item's id and the list column z. If the
    model has structure vectors for these nodes, they are in a second list column, structure.
    `help(distgp.api)` explains workers, address, device, placement, stall_timeout, seed, overwrite and set.

    Args:
        store: The store to embed.
        model: A pretrained model.
        out: A .parquet, .csv or .tsv file.
        level: What to embed: node or graph. Default: graph for a collection of graphs, and otherwise node.
        pooling: How the vectors of a graph's nodes are combined: sum or mean.
        representation: Add the list column representation, with all that the default tuner's linear views read.
    """
    return _run("embed", settings.EmbedSettings, _given(locals()))


def serve(
    prompts: Path,
    *,
    store: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    address: str | None = None,
    replicas: int | None = None,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Answer HTTP requests from saved prompts, and follow their updates and their store's appends.

    It returns after SIGTERM or Ctrl-C. `set` may hold the other arguments. `Predictor` does the same in Python.

    Args:
        prompts: The result of `distgp tune`. On a store with text it may also be that of `distgp pretrain`, which
            answers questions in words.
        store: Another store with the same features. Default: the one that the prompts were tuned on.
        host: The address to listen on. Any address other than loopback needs a token.
        port: The port to listen on; 0 takes a free one.
        token: The bearer token that clients must send. Default: the environment variable DISTGP_TOKEN, which, unlike
            a flag, other users of the machine cannot see.
        address: A Ray cluster on which to run the server, as replicas of Ray Serve.
        replicas: The number of server processes. Default: 1 on this machine, and 2 on a cluster.
    """
    _run("serve", settings.ServeSettings, _given(locals()))


def run(
    job: Path,
    *,
    out: Path | None = None,
    workers: Workers | None = None,
    address: str | None = None,
    device: Device | None = None,
    placement: Placement | None = None,
    stall_timeout: float | None = None,
    seed: int | None = None,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> str:
    """Run a job file's stages, skipping those already done.

    Returns the run's folder. Where given, workers, address, device, placement, stall_timeout and seed replace the
    job's own; `help(distgp.api)` explains them.

    Args:
        job: A YAML job file.
        out: The run's folder. Default: the job's `out`, or runs/NAME.
        overwrite: Redo the stages whose inputs or settings have changed.
        set: Changes to the job's settings, named by paths such as tune.shots or experiment.pretrain.steps.
    """
    given = {name: value for name, value in _given(locals()).items() if value is not None or name in options}
    return _run("run", settings.RunSettings, given)


def report(
    folder: Path,
    *,
    out: Path | None = None,
    overwrite: bool = False,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> str:
    """Write a self-contained HTML report on a run, a store, a model or prompts.

    Returns the page's path. `set` may hold the other arguments.

    Args:
        folder: The folder of a run, a store, a model, a start or prompts.
        out: An .html file. Default: report.html in that folder.
        overwrite: Replace an existing page.
    """
    return _run("report", settings.ReportSettings, _given(locals()))


def info(path: Path, *, json: bool = False, set: Mapping[str, Any] | None = None, **options: Any) -> dict[str, Any]:
    """Describe a store, a model, a start, prompts or a run.

    Returns a dictionary. `set` may hold the other arguments.

    Args:
        path: A store, a model, a start, prompts or a run's folder.
        json: Print JSON. It affects only the command.
    """
    return _run("info", settings.InfoSettings, _given(locals()))


def cache(
    *, clear: bool = False, json: bool = False, set: Mapping[str, Any] | None = None, **options: Any
) -> dict[str, Any]:
    """Show what this host's cache holds, and for which stores.

    Returns a dictionary. `set` may hold the other arguments.

    Args:
        clear: Empty the cache first. Running jobs keep what they have opened, and build the rest again.
        json: Print JSON. It affects only the command.
    """
    return _run("cache", settings.CacheSettings, _given(locals()))


def doctor(*, set: Mapping[str, Any] | None = None, **options: Any) -> list[dict[str, Any]]:
    """Check which back ends work, by running each on a small batch.

    Returns the name, status and detail of each back end, and how to install it if it is missing. `set` has no keys.
    """
    return _run("doctor", settings.VerbSettings, _given(locals()))


def load_encoder(model: Path, store: Path | None = None) -> "nn.Module":
    """Return a model's encoder as a torch module, which is called as `encoder(x, edge_index)`.

    The module is in eval mode, and its weights can be fine-tuned. If the encoder reads structure vectors, call it on
    the whole store as `to_pyg` returns it, or pass the nodes' numbers in the store as `n_id`.

    Args:
        model: A pretrained model.
        store: The store whose features the encoder will be given. It matters only for a model that was pretrained on
            several stores, or whose store has moved. Default: the first that it was pretrained on.
    """
    from distgp.io.location import Location
    from distgp.nn.exported import PretrainedEncoder
    from distgp.store.reader import Store

    return PretrainedEncoder.load(Location.of(model), Store.open(store) if store else None)


def to_pyg(store: Path) -> "Data | HeteroData":
    """Load a store into memory as PyG's `Data`, in the store's node order and without its held-out edges.

    The result has `x`, `edge_index` and your `id`. Where the store has them, it also has `y`, `kind`, `edge_weight`,
    `edge_attr` and `edge_y`. A collection of graphs adds `batch`, `graph_id` and `graph_y`. A missing class is -1, and
    a missing number is NaN. Linked tables become `HeteroData`, with these attributes for each type. Nodes and edges
    with times have `time`, in seconds.
    """
    from distgp.store.pyg import to_data, to_hetero_data
    from distgp.store.reader import Store

    opened = Store.open(store)
    return to_hetero_data(opened) if opened.manifest.tables else to_data(opened)


def pyg_stores(store: Path) -> "tuple[FeatureStore, GraphStore]":
    """Return a store as the memory-mapped feature store and graph store that PyG's `NeighborLoader` takes.

    The loader's `input_nodes` are numbered as in `to_pyg`.
    """
    from distgp.store.pyg import PygFeatureStore, PygGraphStore
    from distgp.store.reader import Store

    opened = Store.open(store)
    return PygFeatureStore(opened), PygGraphStore(opened)


def pyg_encoder(build: "Callable[..., nn.Module]") -> "type[Layer]":
    """Adapt a PyG convolution or model for `register_encoder`.

    `build(in_channels, out_channels)` makes the module; a class such as `GATv2Conv` will do. If it has a parameter
    `edge_dim`, the module gets the store's edge features. A convolution is stacked once per hop. Any other module is
    the whole encoder, and is called as `module(x, edge_index)`.
    """
    from distgp.nn.pyg import PygLayer

    return type("PygLayer", (PygLayer,), {"build": staticmethod(build)})


def register_encoder(name: str, layer: "type[Layer]") -> None:
    """Register a layer for `pretrain(encoder=name)`. Any program that opens such a model must register it too."""
    from distgp.nn.encoder import ENCODERS
    from distgp.nn.layers import Layer

    ENCODERS.add(name, layer, Layer)


def register_objective(name: str, objective: "type[Objective]") -> None:
    """Register an objective for `pretrain(method=name)`. The class is sent to Ray's workers with the job."""
    from distgp.pretraining.objectives import OBJECTIVES, base

    OBJECTIVES.add(name, objective, base.Objective)


def register_tuner(name: str, tuner: "type[Tuner]") -> None:
    """Register a tuner for `tune(method=name)`. Any program that predicts with its prompts must register it too."""
    from distgp.tuning import base, methods

    methods.register(name, tuner, base.Tuner)
