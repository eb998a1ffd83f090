"""The `cache` verb, which shows or empties the host cache. It imports neither torch nor Ray."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from distgp.log import logger
from distgp.settings import CacheSettings
from distgp.store.cache import STORE_PATH, Entry, cache_root, clear, is_mapped, list_entries, size_limit


def _store(fingerprint: str, entries: list[Entry]) -> dict[str, Any]:
    path = None
    with suppress(OSError):
        path = (entries[-1].folder.parent / STORE_PATH).read_text()
    return {
        "store": path,
        "fingerprint": fingerprint,
        "entries": len(entries),
        "bytes": sum(entry.bytes for entry in entries),
        "last_used": datetime.fromtimestamp(entries[-1].used).isoformat(" ", "seconds"),
        "in_use": any(is_mapped(entry.folder) for entry in entries),
    }


def run(settings: CacheSettings) -> dict[str, Any]:
    root = cache_root().parent
    limit = size_limit()
    entries = list_entries(root)
    if settings.clear:
        before = sum(entry.bytes for entry in entries)
        clear(root)
        entries = list_entries(root)
        logger.info(f"Removed {max(0, before - sum(entry.bytes for entry in entries)) / 1e6:,.1f} MB.")
    by_store: dict[str, list[Entry]] = {}
    for entry in entries:
        by_store.setdefault(entry.folder.parent.name, []).append(entry)
    stores = sorted((_store(*one) for one in by_store.items()), key=lambda store: store["last_used"], reverse=True)
    return {"folder": str(root), "bytes": sum(one["bytes"] for one in stores), "limit": limit, "stores": stores}
