import numpy as np
import pytest

from distgp import InputError
from distgp.ingest.sources import molecules
from tests.ingest.helpers import features, labels, notes, pairs, shard_files

pytest.importorskip("rdkit")
SMILES = ["Cc1ccccc1", "not a molecule", "[Na+].[Cl-]", "Oc1ccccc1", "C#N", "C1CCCCC1"]


def test_a_giant_molecule_is_its_own_scaffold(tmp_path):
    store = shard_files(tmp_path, graphs=f"smiles\nc1ccccc1C\nc1ccccc1{'C' * 6000}\nc1ccccc1O\n")
    assert store.table("graphs", ["size", "group"]).to_pydict() == {"size": [7, 6006, 7], "group": [0, 1, 0]}


def test_molecules_agree_with_pyg(tmp_path, monkeypatch):
    from torch_geometric.data import Batch
    from torch_geometric.utils import from_smiles

    monkeypatch.setattr(molecules, "MOLECULES_PER_SLICE", 2)
    store = shard_files(tmp_path, graphs="smiles,energy\n" + "".join(f"{s},{n}.5\n" for n, s in enumerate(SMILES)))
    expected = Batch.from_data_list([from_smiles(smiles) for smiles in SMILES if " " not in smiles])
    x = features(store)
    assert x[:, :119].argmax(axis=1).tolist() == expected.x[:, 0].tolist()
    assert np.array_equal(x.sum(axis=1), np.full(len(x), 9))
    bond_types = {1: 0, 3: 2, 12: 3}
    bonds = {
        tuple(ends): bond_types[kind]
        for ends, kind in zip(expected.edge_index.T.tolist(), expected.edge_attr[:, 0].tolist(), strict=True)
    }
    assert dict(zip(pairs(store), features(store, "edges")[:, :5].argmax(axis=1), strict=True)) == bonds
    # Toluene and phenol share a scaffold, and so do molecules without rings.
    assert store.table("graphs", ["graph", "group"]).to_pydict() == {"graph": [0, 2, 3, 4, 5], "group": [0, 1, 0, 1, 2]}
    assert labels(store, "graph") == [0.5, 2.5, 3.5, 4.5, 5.5]
    assert "Skipped 1 row " in notes(store)
    assert "graphs.csv line 3" in notes(store)


def test_a_column_without_molecules_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: RDKit can read neither"):
        shard_files(tmp_path, graphs="name,y\nwater,1\n", smiles="name")
