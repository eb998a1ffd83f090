"""Under `--append`, the store's rows that new rows link to. They are numbered after the staged ones."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distgp.ingest.schema.links import LINKED_ROWS, LinkedTable
from distgp.ingest.schema.slices import node_hashes
from distgp.ingest.steps import StepWorker
from distgp.store.history import with_first_links
from distgp.store.kinds import NodeTypeIndex
from distgp.store.reader import Store
from distgp.tables.keys import hash_keys, read_keys


def find_linked_rows(worker: StepWorker, tables: Sequence[LinkedTable], store: Store) -> None:
    wanted: dict[int, list[np.ndarray]] = {}
    for linked in tables:
        for chunk in linked.chunks:
            rows = chunk.load(worker)
            for column, kind in linked.links.items():
                wanted.setdefault(kind, []).append(hash_keys(pc.unique(read_keys(rows, column).drop_null())))
    found = [pa.table(dict.fromkeys(["hash", "time", "node"], np.zeros(0, np.int64)))]
    for kind, keys in wanted.items():
        if batches := list(store.batches_of_type(kind, ["hash", "time"])):
            nodes = pa.array(NodeTypeIndex(store.manifest).nodes_of(kind))
            stored = pa.Table.from_batches(batches).append_column("node", nodes)
            hashes = pa.array(node_hashes(tables[kind].table.name, np.concatenate(keys)))
            found.append(stored.filter(pc.is_in(stored["hash"], hashes)))
    linked_rows = pa.concat_tables(found).sort_by("hash")
    exists_from = with_first_links(store, linked_rows["node"].to_numpy(), linked_rows["time"].to_numpy())
    worker.put(LINKED_ROWS, linked_rows.append_column("exists_from", pa.array(exists_from)).combine_chunks())
