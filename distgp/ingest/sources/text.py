"""Embed text with a sentence-transformers model."""

import importlib.util
import os
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.config import digest
from distgp.errors import InputError
from distgp.ingest.staged import Dtype
from distgp.ingest.steps import StepWorker
from distgp.io.location import Location
from distgp.store.reader import list_column, matrix

#: Small enough to share the work out, and to lose little when a run is killed.
TEXTS_PER_SLICE = 4096


def check_installed(table: str, column: str) -> None:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise InputError(
            f'{table}: embedding the column "{column}" needs sentence-transformers. '
            f"Run `pip install sentence-transformers`, or pass --ignore {column}."
        )


def model_source(model: str) -> str:
    """What to load: a folder's absolute path, or a full hub id."""
    folder = os.path.abspath(os.path.expanduser(model))
    if os.path.isdir(folder):
        return folder
    if model.startswith((".", "/", "~")):
        raise InputError(f"{model}: the --text-model folder was not found. Check the path.")
    return model if "/" in model else f"sentence-transformers/{model}"


def model_identity(source: str) -> str:
    """What a store records: the hub id, or a folder's name with a hash of its files, wherever it lies."""
    if not os.path.isabs(source):
        return source
    folder = Location(source)
    hashes = [(name, (folder / name).sha256()) for name in folder.files() if not name.startswith(".")]
    return f"{folder.name}@{digest(hashes)[:12]}"


@lru_cache(maxsize=1)
def _model(source: str, device: str) -> Any:
    from sentence_transformers import SentenceTransformer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    try:
        return SentenceTransformer(source, device=device, trust_remote_code=False)
    except Exception as error:  # The hub client, the tokeniser and the weights each have their own errors.
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"The text model {source} cannot be loaded ({cause}). Check --text-model.") from None


def embed_texts(texts: pa.Array, source: str, device: str) -> np.ndarray:
    """[rows, width] of unit length, and zero for a blank. Each distinct text is embedded once."""
    distinct = pc.dictionary_encode(pc.utf8_trim_whitespace(texts.fill_null("")))
    sentences = distinct.dictionary.to_pylist()
    vectors = _model(source, device).encode(sentences or [""], normalize_embeddings=True, show_progress_bar=False)
    vectors[: len(sentences)][np.array([not sentence for sentence in sentences], bool)] = 0
    return vectors[distinct.indices.to_numpy()]


def embed_slice(worker: StepWorker, name: str, source: str, column: str, dtype: Dtype) -> tuple[str, int]:
    """Replace a slice's `text` by its embedding, at the end of `column`. Returns the new slice and the width."""
    rows = worker.get(name)
    vectors = embed_texts(rows["text"].combine_chunks(), source, worker.device).astype(dtype)
    x = vectors
    if column in rows.column_names:
        x = np.hstack([matrix(rows[column].combine_chunks()), vectors])
    rows = rows.select([other for other in rows.column_names if other not in ("text", column)])
    return worker.put(f"{name}-embedded", rows.append_column(column, list_column(x))), vectors.shape[1]
