"""The nodes' own texts, which a store keeps beside their embeddings."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from distgp.errors import InputError
from distgp.store.cache import entry, write_array
from distgp.store.reader import Store


def keeps_texts(store: Store) -> bool:
    """Return whether a store has its nodes' texts. Linked tables do not, nor do stores of format versions 1 and 2."""
    return store.manifest.node_features.origin == "text" and "text" in store.schema("nodes").names


def check_keeps_texts(store: Store) -> None:
    if not keeps_texts(store):
        raise InputError(
            f"{store.location}: does not keep its nodes' texts, which a trained text encoder reads. Shard it with "
            "a column of text in --nodes, or with --texts."
        )


class CachedTexts:
    """All nodes' texts, mapped from the host cache."""

    def __init__(self, store: Store) -> None:
        check_keeps_texts(store)

        def build(folder: Path) -> None:
            def encoded() -> Iterator[list[bytes]]:
                for batch in store.batches("nodes", ["text"]):
                    yield [text.strip().encode() for text in batch["text"].fill_null("").to_pylist()]

            offsets = np.cumsum([0, *(len(text) for texts in encoded() for text in texts)])
            np.save(folder / "offsets.npy", offsets)
            blocks = (np.frombuffer(b"".join(texts), np.uint8) for texts in encoded())
            write_array(folder / "bytes.npy", (offsets[-1],), np.uint8, blocks)

        arrays = entry(store.manifest.fingerprint, "nodes-text", build)
        self._offsets, self._bytes = arrays["offsets"], arrays["bytes"]

    def take(self, nodes: np.ndarray) -> list[str]:
        spans = zip(self._offsets[nodes], self._offsets[nodes + 1], strict=True)
        return [self._bytes[start:stop].tobytes().decode() for start, stop in spans]
