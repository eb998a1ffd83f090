"""Load a sentence-transformers model, and embed texts with it. That library and torch are imported on first use."""

import importlib.util
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import digest
from distgp.errors import InputError
from distgp.formats.manifest import TextModel
from distgp.hardware import multiplies_bfloat16
from distgp.io.location import Location

if TYPE_CHECKING:
    from torch import Tensor

#: The padded tokens in one batch. A CPU is fastest while a batch's activations stay in its cache.
BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}
#: The texts that are tokenised, and sorted by their length, at a time.
TEXTS_AT_ONCE = 1024
#: The e5 models were trained with these prefixes of queries and documents, but their settings do not say so.
E5_NAME = re.compile(r"\be5-(small|base|large)(?!.*instruct)")
E5_PREFIXES = {"query": "query: ", "document": "passage: "}


def check_installed(table: str, column: str) -> None:
    """Refuse to embed a column of text if sentence-transformers is missing."""
    if importlib.util.find_spec("sentence_transformers") is None:
        raise InputError(
            f'{table}: embedding the column "{column}" needs sentence-transformers. '
            f"Run `pip install sentence-transformers`, or pass --ignore {column}."
        )


def model_source(model: str) -> str:
    """Return what to load for `--text-model`: a folder's absolute path, or a full hub id."""
    folder = os.path.abspath(os.path.expanduser(model))
    if os.path.isdir(folder):
        return folder
    if model.startswith((".", "/", "~")):
        raise InputError(f"{model}: the --text-model folder was not found. Check the path.")
    return model if "/" in model else f"sentence-transformers/{model}"


def model_name(source: str) -> str:
    """Return what a store calls a text model: its hub id, or its folder's name with a hash of the files."""
    if not os.path.isabs(source):
        return source
    folder = Location(source)
    hashes = [(name, (folder / name).sha256()) for name in folder.files() if not name.startswith(".")]
    return f"{folder.name}@{digest(hashes)[:12]}"


def load_network(source: str, revision: str | None, device: str) -> Any:
    """Return a new `SentenceTransformer`, in eval mode and without gradients."""
    try:
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        network = SentenceTransformer(source, device=device, revision=revision, trust_remote_code=False)
    except Exception as error:  # The hub client, the tokeniser and the weights each have their own errors.
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"The text model {source} cannot be loaded ({cause}). Check --text-model.") from None
    return network.eval().requires_grad_(False)


def checked_network(model: TextModel, device: str) -> Any:
    """Return a new copy of the network that has embedded a store."""
    if model_name(model_source(model.source)) != model.name:
        raise InputError(f"{model.source}: is no longer the text model that embedded the store. Restore it.")
    return load_network(model.source, model.revision, device)


@lru_cache(maxsize=2)
def frozen_network(model: TextModel, device: str = "cpu") -> Any:
    """Return a `checked_network` that the whole process shares, and that must therefore not be changed."""
    return checked_network(model, device)


def choose_model(given: str, earlier: TextModel | None, device: str) -> TextModel:
    """Describe the model of `--text-model`. If it is that of an `earlier` store, it is used just as it was then."""
    source = model_source(given)
    model = TextModel(name=model_name(source), source=source)
    if earlier and earlier.name == model.name:
        model = earlier.model_copy(update={"source": source})
        return model.model_copy(update={"width": text_width(model, device)})
    network = load_network(source, None, device)
    prefixes = E5_PREFIXES if E5_NAME.search(model.name) else {}
    prefixes = prefixes | {use: prefix for use, prefix in network.prompts.items() if prefix}
    found = {
        "revision": None if os.path.isabs(source) else network.model_card_data.base_model_revision,
        "width": network.get_embedding_dimension(),
        "query_prefix": prefixes.get("query", ""),
        "document_prefix": prefixes.get("document", prefixes.get("passage", "")),
    }
    return model.model_copy(update=found)


def text_width(model: TextModel, device: str = "cpu") -> int:
    """Return the width of an embedding. A store of format version 1 or 2 has not recorded it."""
    return model.width or frozen_network(model, device).get_embedding_dimension()


def _batches(network: Any, texts: Sequence[str]) -> Iterator[tuple["Tensor", dict[str, Any]]]:
    """Yield batches of texts with about equally many tokens, as their positions and the network's input."""
    import torch

    tokens = network.preprocess(list(texts))
    if (mask := tokens.get("attention_mask")) is None:  # Such a model pads nothing.
        yield torch.arange(len(texts)), tokens
        return
    lengths, order = mask.sum(1).sort(descending=True, stable=True)
    start = 0
    while start < len(order):
        rows = order[start : start + max(1, BATCH_TOKENS[network.device.type] // int(lengths[start]))]
        used = mask[rows].any(0)
        yield rows, {name: value[rows][:, used] if torch.is_tensor(value) else value for name, value in tokens.items()}
        start += len(rows)


class Encoded(NamedTuple):
    #: The [texts, width] embeddings of unit length.
    vectors: "Tensor"
    #: The number of texts that fill the model's limit on tokens, beyond which it reads nothing.
    cut: int


def encode(network: Any, texts: Sequence[str]) -> Encoded:
    """Embed some texts on the network's device. Gradients reach any of its weights that need them."""
    import torch
    from sentence_transformers.util import batch_to_device

    positions, vectors, cut = [], [], 0
    for rows, batch in _batches(network, texts):
        if "attention_mask" in batch:
            cut += int((batch["attention_mask"].sum(1) >= network.max_seq_length).sum())
        positions.append(rows)
        vectors.append(network(batch_to_device(batch, network.device))["sentence_embedding"].float())
    in_order = torch.cat(vectors)[torch.cat(positions).argsort().to(network.device)]
    return Encoded(torch.nn.functional.normalize(in_order), cut)


def embed_texts(network: Any, texts: pa.Array | Sequence[str], prefix: str = "") -> tuple[np.ndarray, int]:
    """Return [texts, width] embeddings of unit length, with zeros for blanks, and how many distinct texts were cut.

    Each distinct text is embedded once, after the `prefix`, and in bfloat16 where the hardware multiplies that.
    """
    import torch

    distinct = pc.dictionary_encode(pc.utf8_trim_whitespace(pa.array(texts, pa.string()).fill_null("")))
    sentences = distinct.dictionary.to_pylist()
    vectors = np.zeros((len(sentences), network.get_embedding_dimension()), np.float32)
    filled = np.flatnonzero(list(map(bool, sentences)))
    device = network.device.type
    cut = 0
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, multiplies_bfloat16(device)):
        for start in range(0, len(filled), TEXTS_AT_ONCE):
            rows = filled[start : start + TEXTS_AT_ONCE]
            found = encode(network, [prefix + sentences[row] for row in rows])
            vectors[rows] = found.vectors.cpu().numpy()
            cut += found.cut
    return vectors[distinct.indices.to_numpy()], cut
