"""Write the texts that the GFT jobs embed, into DATA/gft: python jobs/papers/gft_texts.py DATA

BBBP's atoms and bonds are described in words, as the paper's molecules are. WN18RR's definitions are cut short, which
makes them several times cheaper to embed on a CPU.
"""

import sys
from pathlib import Path

import pandas as pd
from rdkit import Chem, RDLogger

WORDS = 8


def atom_text(atom: Chem.Atom) -> str:
    element = Chem.GetPeriodicTable().GetElementName(atom.GetAtomicNum())
    place = "in an aromatic ring" if atom.GetIsAromatic() else "in a ring" if atom.IsInRing() else "in a chain"
    return (
        f"{element} atom {place}, {str(atom.GetHybridization()).lower()} hybridised, with {atom.GetDegree()} "
        f"neighbours, {atom.GetTotalNumHs()} hydrogens and charge {atom.GetFormalCharge()}"
    )


def bond_text(bond: Chem.Bond) -> str:
    return f"{'conjugated ' * bond.GetIsConjugated()}{str(bond.GetBondType()).lower()} chemical bond"


def describe_molecules(table: Path, label: str, folder: Path) -> None:
    RDLogger.DisableLog("rdApp.*")
    source = pd.read_csv(table)
    graphs, nodes, edges = [], [], []
    for number, (smiles, value) in enumerate(zip(source["smiles"], source[label], strict=True)):
        if isinstance(smiles, str) and (molecule := Chem.MolFromSmiles(smiles)):
            first = len(nodes)
            graphs.append((number, value))
            nodes += [(first + atom.GetIdx(), number, atom_text(atom)) for atom in molecule.GetAtoms()]
            edges += [
                (first + b.GetBeginAtomIdx(), first + b.GetEndAtomIdx(), bond_text(b)) for b in molecule.GetBonds()
            ]
    for name, rows, columns in (
        ("graphs", graphs, ["graph", "label"]),
        ("nodes", nodes, ["id", "graph", "text"]),
        ("edges", edges, ["src", "dst", "text"]),
    ):
        pd.DataFrame(rows, columns=columns).to_csv(folder / f"bbbp-{name}.csv", index=False)


def main(data: Path) -> None:
    (folder := data / "gft").mkdir(exist_ok=True)
    describe_molecules(data / "moleculenet/bbbp/raw/BBBP.csv", "p_np", folder)
    rows = (line.split("\t") for line in (data / "kg/WN18RR/raw/entity2text.txt").read_text().splitlines())
    (folder / "wn18rr.txt").write_text("".join(f"{id_}\t{' '.join(text.split()[:WORDS])}\n" for id_, text in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
