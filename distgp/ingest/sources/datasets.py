"""PyG's datasets by name. Raw files are only read; PyG's own classes parse copies of them."""

import json
import os
import re
import tempfile
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from distgp.config import did_you_mean
from distgp.errors import InputError
from distgp.ingest.arrays import Arrays
from distgp.ingest.sources.matrices import map_npy, map_npz
from distgp.ingest.sources.objects import pyg_arrays
from distgp.io.location import Location
from distgp.io.lock import exclusive
from distgp.log import logger

#: The file of each MoleculeNet set, and its label columns. A pattern's "*" takes all that are no id or SMILES.
MOLECULE_SETS = {
    "ESOL": ("delaney-processed.csv", "measured log solubility in mols per litre"),
    "FreeSolv": ("SAMPL.csv", "expt"),
    "Lipo": ("Lipophilicity.csv", "exp"),
    "BBBP": ("BBBP.csv", "p_np"),
    "BACE": ("bace.csv", "Class"),
    "HIV": ("HIV.csv", "HIV_active"),
    "PCBA": ("pcba.csv", "*"),
    "MUV": ("muv.csv", "*"),
    "Tox21": ("tox21.csv", "*"),
    "ToxCast": ("toxcast_data.csv", "*"),
    "SIDER": ("sider.csv", "*"),
    "ClinTox": ("clintox.csv", "*"),
}
#: PyG's class for each family, and the family's names. TU has too many to list.
FAMILIES = {
    "planetoid": ("Planetoid", ["Cora", "CiteSeer", "PubMed"]),
    "amazon": ("Amazon", ["Computers", "Photo"]),
    "webkb": ("WebKB", ["Cornell", "Texas", "Wisconsin"]),
    "tu": ("TUDataset", []),
    "moleculenet": ("MoleculeNet", list(MOLECULE_SETS)),
    "reddit": ("Reddit", [""]),
    "reddit2": ("Reddit2", [""]),
}

REDDIT_FILES = {
    "reddit": ("reddit_data.npz", "reddit_graph.npz"),
    "reddit2": ("adj_full.npz", "feats.npy", "class_map.json"),
}


class _Downloaded(Exception):
    """Stops PyG before it processes what it has downloaded."""


@dataclass(frozen=True)
class Dataset:
    family: str
    name: str
    root: Location

    def __str__(self) -> str:
        return f"{self.family}:{self.name}".rstrip(":")

    @staticmethod
    def named(text: str, root: str | None) -> "Dataset":
        family, _, name = (word.strip() for word in text.partition(":"))
        family = family.lower()
        if family not in FAMILIES:
            names = {other: FAMILIES[other][1] or ["MUTAG"] for other in FAMILIES}
            known = [f"{other}:{name}".rstrip(":") for other in names for name in names[other]]
            same = [full for full in known if full.lower().endswith(f":{family}")]
            hint = f'Did you mean "{same[0]}"?' if same else did_you_mean(family, [*FAMILIES, "synthetic"])
            raise InputError(f'Unknown dataset "{text}". {hint}')
        spelled = {known.lower(): known for known in FAMILIES[family][1]}
        if name.lower() not in spelled and (spelled or not re.fullmatch(r"\w[\w.-]*", name)):
            example = family if spelled else "tu:MUTAG or the like"
            hint = did_you_mean(name, spelled) if any(spelled) else f"Write {example}."
            raise InputError(f'Unknown dataset "{text}". {hint}')
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "distgp-datasets")
        return Dataset(family, spelled.get(name.lower(), name), Location.of(root or default))

    def _find(self, suffix: str) -> Location | None:
        """NAME + suffix under the root, under the family's folder in it, or, for archives, under any folder in it."""
        name = self.name or self.family
        places = [self.root, self.root / self.family, self.root.parent]
        if suffix == ".zip" and self.root.is_local and self.root.is_folder():
            places += [self.root / folder for folder in sorted(os.listdir(self.root.path))]
        found = [
            place / f"{spelling}{suffix}"
            for place in places
            for spelling in (name, name.lower(), name.upper(), name.capitalize())
            if place.is_folder() and (place != self.root.parent or spelling == self.root.name)
        ]
        if not self.name:
            found.append(self.root.with_ending(suffix))
        return next((place for place in found if place.exists() and (suffix == ".zip" or place.files())), None)

    def _open(self, root: str, **methods: Any) -> Any:
        """PyG's dataset under `root`, with some methods replaced."""
        import torch_geometric.datasets

        def quiet(dataset: Any) -> None:
            dataset.log = False
            base._process(dataset)

        base = getattr(torch_geometric.datasets, FAMILIES[self.family][0])
        options = {"use_node_attr": True, "use_edge_attr": True} if self.family == "tu" else {}
        subclass = type(base.__name__, (base,), {"_process": quiet, **methods})
        return subclass(root, self.name, **options) if self.name else subclass(root)

    def raw_folder(self) -> Location:
        """The folder of raw files, which PyG downloads if the root lacks it."""
        if found := self._find("/raw"):
            return found
        folder = self.root if self.root.name.lower() == self.family else self.root / self.family
        cause: object = "the root is not on this machine"
        if folder.is_local:
            logger.info(f"{self} is not under {self.root}. Downloading it there.")

            def stop(dataset: Any) -> None:
                raise _Downloaded(dataset.raw_dir)

            # PyG writes straight into the raw folder, which would then count as whole.
            draft = folder / f".{self.name or self.family}.download"
            try:
                with exclusive(draft):
                    draft.delete()
                    try:
                        self._open(draft.path, _process=stop)
                    except _Downloaded as done:
                        raw = folder / os.path.relpath(done.args[0], draft.path)
                        os.renames(done.args[0], raw.path)
                        return raw
                    finally:
                        draft.delete()
            except Exception as error:  # Each of PyG's download libraries has its own errors.
                cause = error
        raise InputError(
            f"{self} is not under {self.root}, and could not be downloaded ({cause}). "
            f"Pass --root with the folder that holds {self.name or self.family}/raw."
        )

    def arrays(self, directed: bool | None) -> Arrays:
        if not self.name:
            return _reddit(self.raw_folder(), str(self), bool(directed))
        archive = None if self._find("/raw") else self._find(".zip")
        raw = archive or self.raw_folder()
        with tempfile.TemporaryDirectory() as copy:

            def fill(dataset: Any) -> None:
                _copy_raw(raw, Location(dataset.raw_dir))
                if absent := [os.path.basename(path) for path in dataset.raw_paths if not os.path.exists(path)]:
                    raise InputError(f"{raw}: {absent[0]} is missing. Restore it, and check the case of the name.")

            try:
                dataset = self._open(copy, download=fill)
            except InputError:
                raise
            except Exception as error:  # A damaged file can fail anywhere in PyG's parsers.
                raise InputError(f"{raw}: PyG cannot read these files ({error!r}). Fetch them again.") from None
            return pyg_arrays(dataset, str(self), bool(directed))


def _copy_raw(raw: Location, target: Location) -> None:
    if raw.is_folder():
        for name in raw.files():
            (raw / name).copy_to(target / name)
        return
    with raw.open() as stream, zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
            if name.endswith(".txt"):
                (target / name.rpartition("/")[2]).write(archive.read(name))


class _CsrRows:
    """The row of each entry of a CSR matrix, worked out for one slice at a time."""

    def __init__(self, pointers: np.ndarray) -> None:
        self.pointers = np.asarray(pointers, np.int64)

    def __len__(self) -> int:
        return int(self.pointers[-1])

    def __getitem__(self, entries: slice) -> np.ndarray:
        counts: np.ndarray = np.diff(np.clip(self.pointers, entries.start, entries.stop))
        return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def _reddit(raw: Location, source: str, directed: bool) -> Arrays:
    """PyG's classes would hold all of Reddit in memory, so its raw arrays are mapped from disk instead."""
    if absent := [name for name in REDDIT_FILES[source] if not (raw / name).exists()]:
        raise InputError(f"{raw}: {absent[0]} is missing. Restore it, or remove the folder to download it again.")
    if source == "reddit":
        nodes = map_npz(raw / "reddit_data.npz", ("feature", "label"))
        coo = map_npz(raw / "reddit_graph.npz", ("row", "col"))
        x = nodes["feature"]
        return Arrays((coo["row"], coo["col"]), x, nodes["label"], directed=directed, nodes=len(x), source=source)
    csr = map_npz(raw / "adj_full.npz", ("indptr", "indices"))
    x = map_npy(raw / "feats.npy")
    try:
        classes = json.loads((raw / "class_map.json").read())
    except (OSError, ValueError) as error:
        raise InputError(f"{raw / 'class_map.json'}: cannot be read ({error}). Fetch it again.") from None
    y = [classes.get(str(node)) for node in range(len(x))]
    return Arrays((_CsrRows(csr["indptr"]), csr["indices"]), x, y, directed=directed, nodes=len(x), source=source)
