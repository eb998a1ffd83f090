"""Turn a table of SMILES into a collection of graphs, with RDKit."""

import hashlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distgp.config import Config
from distgp.errors import InputError
from distgp.formats.manifest import Dtype, FeatureSpace, LabelColumn
from distgp.ingest.chunks import Chunk, StagedTable, infer_labels
from distgp.ingest.labels import LabelTyping, describe_labels
from distgp.ingest.sources.ids import graph_ids, graph_labels, id_type
from distgp.ingest.steps import GRAPHS, MEMBERSHIP, StagedGraph, StepRunner, StepWorker
from distgp.log import counted
from distgp.store.reader import list_column, matrix
from distgp.tables.limits import MAX_SMILES_CHARACTERS

MOLECULES_PER_SLICE = 1000
#: Finding a scaffold takes cubic time, so a molecule with more atoms counts as its own scaffold.
MAX_SCAFFOLD_ATOMS = 500
#: The width of each property's one-hot code, whose last place also takes all larger values. They are those of OGB:
#: element, chirality, degree, charge + offset, hydrogens, radical electrons, hybridisation, aromatic, in a ring.
ATOM_WIDTHS = (119, 4, 7, 7, 5, 3, 8, 2, 2)
CHARGE_OFFSET = 3
#: The widths of a bond's properties: type (single, double, triple, aromatic or other), stereo, and conjugation.
BOND_WIDTHS = (5, 6, 2)
_BOND_TYPES = {"SINGLE": 0, "DOUBLE": 1, "TRIPLE": 2, "AROMATIC": 3}


class _ParsedSlice(Config):
    #: The name that the slice's files in the scratch space end with.
    key: str
    atoms: int
    bonds: int
    #: The place of the first SMILES that does not parse.
    failure: str | None


def _atom(atom: Any) -> tuple[int, ...]:
    return (
        atom.GetAtomicNum(),
        int(atom.GetChiralTag()),
        atom.GetTotalDegree(),
        atom.GetFormalCharge() + CHARGE_OFFSET,
        atom.GetTotalNumHs(),
        atom.GetNumRadicalElectrons(),
        int(atom.GetHybridization()),
        atom.GetIsAromatic(),
        atom.IsInRing(),
    )


def _codes(rows: Sequence[tuple[int, ...]], widths: tuple[int, ...]) -> pa.Array:
    return list_column(np.array(rows, np.int64).reshape(-1, len(widths)).clip(0, np.array(widths) - 1).astype(np.uint8))


def _one_hot(codes: pa.ChunkedArray, widths: tuple[int, ...], dtype: Dtype) -> pa.Array:
    x = np.zeros((len(codes), sum(widths)), dtype)
    np.put_along_axis(x, matrix(codes.combine_chunks()) + np.cumsum([0, *widths[:-1]]), 1, axis=1)
    return list_column(x)


def _parse(worker: StepWorker, item: tuple[Chunk, int], column: str) -> _ParsedSlice:
    """Parse a slice of SMILES, and save its atoms and bonds, which are numbered within the slice.

    Each row's Bemis–Murcko scaffold and number of atoms are saved too. That number is 0 if the row does not parse.
    """
    from rdkit import Chem, rdBase
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    chunk, start = item
    table = chunk.load(worker).rows(slice(start, start + MOLECULES_PER_SLICE))
    texts = [str(text or "").strip() for text in table.data[column].to_pylist()]
    too_long = np.array([len(text) > MAX_SMILES_CHARACTERS for text in texts])
    table.refuse(too_long, column, f"the SMILES is longer than the limit of {MAX_SMILES_CHARACTERS:,} characters.")
    atoms: list[tuple[int, ...]] = []
    ends, bonds = [], []
    sizes = np.zeros(len(texts), np.int64)
    scaffolds = np.zeros(len(texts), np.int64)
    with rdBase.BlockLogs():
        for row, text in enumerate(texts):
            if (molecule := Chem.MolFromSmiles(text)) is None:
                continue
            for bond in molecule.GetBonds():
                ends.append((len(atoms) + bond.GetBeginAtomIdx(), len(atoms) + bond.GetEndAtomIdx()))
                bond_type = _BOND_TYPES.get(bond.GetBondType().name, len(_BOND_TYPES))
                bonds.append((bond_type, int(bond.GetStereo()), bond.GetIsConjugated()))
            atoms += map(_atom, molecule.GetAtoms())
            sizes[row] = molecule.GetNumAtoms()
            Chem.RemoveStereochemistry(molecule)
            scaffold = MurckoScaffoldSmiles(mol=molecule) if sizes[row] <= MAX_SCAFFOLD_ATOMS else text
            scaffolds[row] = int(hashlib.sha256(scaffold.encode()).hexdigest()[:15], 16)
    key = f"{chunk.key}-{start}"
    src, dst = np.array(ends, np.int32).reshape(-1, 2).T
    worker.put(f"staged/atoms-{key}", pa.table({"codes": _codes(atoms, ATOM_WIDTHS)}))
    worker.put(f"staged/bonds-{key}", pa.table({"src": src, "dst": dst, "codes": _codes(bonds, BOND_WIDTHS)}))
    worker.put(f"staged/molecules-{key}", pa.table({"size": sizes, "scaffold": scaffolds}))
    failure = None if sizes.all() else table.place(int(sizes.argmin()))
    return _ParsedSlice(key=key, atoms=len(atoms), bonds=len(bonds), failure=failure)


def _expand(worker: StepWorker, item: tuple[str, int], dtype: Dtype) -> tuple[str, str]:
    """Write a parsed slice's nodes and edges with one-hot features. `item` has its key and its first node."""
    key, first = item
    atoms = worker.get(f"staged/atoms-{key}")
    bonds = worker.get(f"staged/bonds-{key}")
    numbers = np.arange(len(atoms)) + first
    nodes = {"node": numbers, "id": numbers, "x_0": _one_hot(atoms["codes"], ATOM_WIDTHS, dtype)}
    edges = {end: bonds[end].to_numpy() + first for end in ("src", "dst")}
    edges["x"] = _one_hot(bonds["codes"], BOND_WIDTHS, dtype)
    return worker.put(f"staged/nodes-{key}", pa.table(nodes)), worker.put(f"staged/edges-{key}", pa.table(edges))


def _collect(worker: StepWorker, staged: StagedTable, keys: Sequence[str], labels: Sequence[LabelColumn]) -> int:
    """Write `GRAPHS` and `MEMBERSHIP`, with scaffolds as groups, and return the number of graphs."""
    molecules = pa.concat_tables(worker.get(f"staged/molecules-{key}") for key in keys)
    sizes = molecules["size"].to_numpy()
    ids = np.arange(len(sizes))
    if "graph" in staged.roles.columns:
        _, ids = graph_ids(worker, staged, id_type([staged]))
    graphs = pa.table({"graph": ids} | graph_labels(worker, staged, labels)).filter(sizes > 0)
    groups = molecules["scaffold"].filter(sizes > 0).combine_chunks().dictionary_encode().indices
    worker.put(GRAPHS, graphs.add_column(1, "group", groups))
    worker.put_array(MEMBERSHIP, np.repeat(np.arange(len(graphs), dtype=np.int32), sizes[sizes > 0]))
    return len(graphs)


def stage_molecules(
    steps: StepRunner, source: str, staged: StagedTable, dtype: Dtype, typing: LabelTyping
) -> StagedGraph:
    """Stage a table of SMILES, and skip rows that do not parse. Without ids, graphs are named by their rows from 0."""
    if importlib.util.find_spec("rdkit") is None:
        raise InputError(f"{staged.name}: reading SMILES needs RDKit. Run `pip install rdkit`.")
    items = [(chunk, start) for chunk in staged.chunks for start in range(0, chunk.rows, MOLECULES_PER_SLICE)]
    parsed = steps.map("Parsing SMILES", _parse, items, staged.roles.columns["smiles"])
    failure = next((result.failure for result in parsed if result.failure), None)
    keys = [result.key for result in parsed]
    starts = np.cumsum([0, *(result.atoms for result in parsed)]).tolist()
    if not starts[-1]:
        problem = "RDKit can read neither this SMILES nor any other"
        raise InputError(f"{failure}: {problem}. Name their column with --smiles.")
    slices = steps.map("Encoding atoms", _expand, list(zip(keys, starts, strict=False)), dtype)
    labels = infer_labels([staged], typing, "graph")
    graphs = steps.one(_collect, staged, keys, labels)
    notes = staged.notes + describe_labels({"graph": labels})
    if failure:
        skipped = counted(staged.rows - graphs, "row")
        notes.append(f"Skipped {skipped} whose SMILES RDKit cannot read; the first is {failure}.")
    return StagedGraph(
        source=source,
        nodes=starts[-1],
        edges=sum(result.bonds for result in parsed),
        graphs=graphs,
        node_slices=[nodes for nodes, _ in slices],
        edge_slices=[edges for _, edges in slices],
        node_features=FeatureSpace(width=sum(ATOM_WIDTHS), origin="atoms"),
        edge_features=FeatureSpace(width=sum(BOND_WIDTHS), origin="atoms"),
        labels={"graph": labels},
        grouped=True,
        numbered_nodes=True,
        numbered_graphs="graph" not in staged.roles.columns,
        notes=notes,
    )
