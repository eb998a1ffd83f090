"""RDKit's view of a store's molecules equals its view of their SMILES."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import distgp
from distgp.representation import molecules
from distgp.sampling.graph import LocalGraph
from distgp.store.reader import Store

Chem = pytest.importorskip("rdkit.Chem")

AWKWARD = [
    *("C", "[Na+].[Cl-]", "CC(=O)[O-]", "C[N+](C)(C)C", "[CH3]", "N#Cc1ccccc1", "c1cc[nH]c1", "O=[N+]([O-])c1ccccc1"),
    *("C1CC2CCC1C2", "CS(=O)(=O)O", "c1ccc2ccccc2c1", "Cl[Pt](Cl)(N)N", "O=c1cccc[nH]1", "OP(=O)(O)OCC=C"),
]


def store_of(smiles, out, **labels):
    return distgp.shard(graphs=pd.DataFrame({"smiles": smiles, **labels}), out=out, workers=1)


def test_rebuilt_molecules_are_described_as_their_smiles_are(tmp_path):
    graph = LocalGraph(Store.open(store_of(AWKWARD, tmp_path / "store")))
    expected = molecules.describe([Chem.MolFromSmiles(smiles) for smiles in AWKWARD])
    assert_close(molecules.molecule_rows(graph), expected, atol=1e-3, rtol=1e-3)


def test_so_are_real_ones_in_parallel(data_dir, ray_executor, tmp_path):
    smiles = pd.read_csv(data_dir / "moleculenet/tox21/raw/tox21.csv").smiles[:1200]
    parsed = [molecule for molecule in map(Chem.MolFromSmiles, smiles) if molecule]
    graph = LocalGraph(Store.open(store_of([Chem.MolToSmiles(molecule) for molecule in parsed], tmp_path / "store")))
    rows = molecules.molecule_rows(graph, ray_executor)
    assert torch.isclose(rows, molecules.describe(parsed), atol=1e-2).all(1).float().mean() > 0.99


def test_tasks_share_one_description_and_keep_no_molecule(tmp_path, monkeypatch):
    random, described, describe = np.random.default_rng(0), [], molecules.describe
    monkeypatch.setattr(molecules, "describe", lambda given: described.append(len(given)) or describe(given))
    smiles = pd.Series(["C" + "".join(random.choice(["C", "N", "O", "C(C)", "C(=O)"], 8)) for _ in range(600)])
    store = store_of(smiles, tmp_path / "store")
    model = distgp.pretrain(store, out=tmp_path / "model", workers=1)
    is_ester = smiles.str.contains("C(=O)O", regex=False) | smiles.str.contains("OC(=O)", regex=False)
    sizes = []
    for count in (200, 500):
        labels = pd.DataFrame({"graph": range(600), "label": is_ester.astype(int)})
        labels["split"] = np.where(labels.graph < count, "train", "test")
        scores = distgp.tune(store, model=model, labels=labels, out=tmp_path / str(count), workers=1)
        sizes.append((tmp_path / str(count) / "chunks/0/prompts.safetensors").stat().st_size)
        assert scores.auroc[0] > max(0.9, scores.floor_auroc[0])
    assert described == [600] and max(sizes) < 20_000  # three molecules' rows
