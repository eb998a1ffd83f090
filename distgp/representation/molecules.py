"""RDKit's fingerprints and descriptors for a store of molecules.

A store keeps no SMILES. Each molecule is therefore rebuilt from its stored atoms and bonds.
"""

import importlib.metadata
import importlib.util
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distgp.config import digest
from distgp.executor import Executor
from distgp.formats.manifest import Level, Manifest
from distgp.ingest.sources.molecules import ATOM_WIDTHS, BOND_WIDTHS, CHARGE_OFFSET
from distgp.nn.features import signed_log
from distgp.sampling.graph import Graph
from distgp.store.cache import cached_array, has_entry

#: The columns of a molecule's row: counts of circular substructures (Morgan, radius 2), counts of pairs of atoms at
#: each distance, and descriptors.
MORGAN = slice(0, 2048)
ATOM_PAIRS = slice(2048, 3072)
DESCRIPTORS = slice(3072, 3162)
#: The RDKit properties that are quick to compute. The descriptors are these, 42 quantum numbers and 36 surface areas.
PROPERTIES = [
    *("amw", "CrippenClogP", "CrippenMR", "tpsa", "labuteASA", "FractionCSP3", "hallKierAlpha"),
    *("NumHBD", "NumHeteroatoms", "NumAromaticRings", "NumAliphaticRings", "NumAromaticHeterocycles"),
]
#: The largest molecule that gets atom pairs. They need all distances between atoms, which takes cubic time.
MAX_PAIRED_ATOMS = 500
#: The number of molecules that one Ray task describes, in about two seconds.
MOLECULES_PER_TASK = 1000
#: The number of molecules that one core describes in a minute.
LARGE_STORE = 30_000


def holds_molecules(manifest: Manifest) -> bool:
    return manifest.node_features.origin == "atoms"


def has_rdkit() -> bool:
    return importlib.util.find_spec("rdkit") is not None


def is_large(manifest: Manifest) -> bool:
    """Return whether a store has enough molecules that describing them is worth starting Ray for."""
    return holds_molecules(manifest) and manifest.graphs > LARGE_STORE


def precompute(graph: Graph, level: Level, executor: Executor) -> None:
    """Have all workers fill this host's cache, if the items are molecules."""
    if level == "graph" and holds_molecules(graph.manifest) and has_rdkit():
        molecule_rows(graph, executor)


def _entry() -> str:
    return f"molecules-{digest(PROPERTIES, DESCRIPTORS.stop, importlib.metadata.version('rdkit'))}"


def are_cached(graph: Graph) -> bool:
    return has_entry(graph.manifest.fingerprint, _entry())


def describe_some(graph: Graph, graphs: Iterable[int]) -> Tensor:
    """Return the `molecule_rows` of some graphs, without using the cache."""
    return describe([molecule for number in graphs for molecule in rebuild(graph, number, number + 1)])


def molecule_rows(graph: Graph, executor: Executor | None = None) -> Tensor:
    """Return the [graphs, columns] rows of all molecules, in float16 after a signed log1p. They are cached."""
    starts = range(0, graph.graphs, MOLECULES_PER_TASK)
    shape = (graph.graphs, DESCRIPTORS.stop)
    workers = executor or Executor()
    fingerprint = graph.manifest.fingerprint
    return torch.from_numpy(
        cached_array(fingerprint, _entry(), shape, "float16", lambda: workers.map(_rows, graph, starts))
    )


def _codes(one_hot: Tensor, widths: tuple[int, ...]) -> np.ndarray:
    return torch.stack([part.argmax(1) for part in one_hot.cpu().split(widths, 1)], 1).numpy()


def rebuild(graph: Graph, start: int, stop: int) -> list[Any]:
    """Return the graphs from `start` to `stop` as RDKit molecules, without their stereochemistry."""
    from rdkit import Chem

    bond_types = [Chem.BondType.names[name] for name in ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC", "ZERO")]
    bounds = graph.graph_ptr[start : stop + 1].tolist()
    atoms = _codes(graph.features.span(bounds[0], bounds[-1]), ATOM_WIDTHS).tolist()
    edges = graph.topology.neighbours(torch.arange(bounds[0], bounds[-1], device=graph.device))
    edges = edges.select(edges.col < edges.rows() + bounds[0])  # Keep each bond once.
    assert edges.attr is not None
    bonds = np.column_stack([edges.rows().cpu() + bounds[0], edges.col.cpu(), _codes(edges.attr, BOND_WIDTHS)[:, 0]])
    first_bond = edges.ptr.tolist()
    molecules = []
    for first, last in pairwise(bounds):
        molecule = Chem.RWMol()
        for element, _, _, charge, hydrogens, radicals, _, aromatic, _ in atoms[first - bounds[0] : last - bounds[0]]:
            atom = Chem.Atom(element)
            atom.SetFormalCharge(charge - CHARGE_OFFSET)
            atom.SetNumExplicitHs(hydrogens)
            atom.SetNoImplicit(True)
            atom.SetNumRadicalElectrons(radicals)
            atom.SetIsAromatic(bool(aromatic))
            molecule.AddAtom(atom)
        for one, other, kind in bonds[first_bond[first - bounds[0]] : first_bond[last - bounds[0]]].tolist():
            molecule.AddBond(one - first, other - first, bond_types[kind])
        # Valences and aromaticity were settled when the SMILES was read.
        molecule.UpdatePropertyCache(strict=False)
        flags = Chem.SanitizeFlags
        Chem.SanitizeMol(
            molecule, flags.SANITIZE_SYMMRINGS | flags.SANITIZE_SETCONJUGATION | flags.SANITIZE_SETHYBRIDIZATION
        )
        molecules.append(molecule)
    return molecules


def describe(molecules: list[Any]) -> Tensor:
    """Return the [molecules, columns] rows of RDKit molecules, in the form of `molecule_rows`."""
    from rdkit import rdBase
    from rdkit.Chem import rdFingerprintGenerator as generators
    from rdkit.Chem import rdMolDescriptors as descriptors

    morgan = generators.GetMorganGenerator(radius=2, fpSize=MORGAN.stop)
    pairs = generators.GetAtomPairGenerator(fpSize=ATOM_PAIRS.stop - ATOM_PAIRS.start)
    properties = descriptors.Properties(PROPERTIES)
    rows = np.zeros((len(molecules), DESCRIPTORS.stop), np.float32)
    with rdBase.BlockLogs():
        for row, molecule in zip(rows, molecules, strict=True):
            row[MORGAN] = morgan.GetCountFingerprintAsNumPy(molecule)
            if molecule.GetNumAtoms() <= MAX_PAIRED_ATOMS:
                row[ATOM_PAIRS] = pairs.GetCountFingerprintAsNumPy(molecule)
            row[DESCRIPTORS] = [
                *properties.ComputeProperties(molecule),
                *descriptors.MQNs_(molecule),
                *descriptors.SlogP_VSA_(molecule),
                *descriptors.SMR_VSA_(molecule),
                *descriptors.PEOE_VSA_(molecule),
            ]
    return signed_log(torch.from_numpy(rows).nan_to_num(0, 0, 0)).half()


def _rows(graph: Graph, start: int) -> np.ndarray:
    return describe(rebuild(graph, start, min(start + MOLECULES_PER_TASK, graph.graphs))).numpy()
