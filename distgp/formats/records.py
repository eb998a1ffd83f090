"""The JSON records of saved models, checkpoints and runs. Reading them needs no torch."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from distgp.config import Config, digest
from distgp.formats.manifest import Dtype, FeatureSpace, Manifest
from distgp.io.document import Checksum, Document, Fingerprint

#: The form in which an encoder gets the node features.
Inputs = Literal["scaled", "raw", "constant", "propagated", "counts"]
#: The most columns in the joint projection of a node's views.
PROJECTION = 256
#: The number of rows in each file of the structure vectors of format version 1.
STRUCTURE_ROWS_IN_VERSION_1 = 1 << 14

#: By method: the options that were added after format version 1, with the values that a model without them had.
ADDED_PRETRAINING_OPTIONS: dict[str, dict[str, Any]] = {
    "adgcl": {"drop_target": 0.0, "drop_neighbours": False, "projection": "mlp"},
    "gft": {"project": True},
    "graphcl": {"projection": "mlp"},
}


def with_added_options(content: dict[str, Any], added: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return a record's content with the `added` options of its method filled in where it lacks them."""
    options = content.get("options")
    if not isinstance(options, dict):  # damaged, which validation will report
        return content
    return content | {"options": added.get(str(content.get("method")), {}) | options}


class StoreReference(Config):
    """What a saved result keeps in order to find its store again."""

    path: str
    #: The store's path relative to the folder of this record, for when both are moved together.
    relative: str | None = None
    fingerprint: Fingerprint
    source: str = ""


class BorrowedRepresentation(Config):
    """What the model in a folder of prompts keeps in order to find the representation of the model that it copies."""

    path: str
    #: The path relative to the folder of this record, for when both are moved together.
    relative: str | None = None
    #: The checksum of its `RepresentationRecord`.
    checksum: Checksum


class ModelRecord(Document):
    """The description of a saved model.

    Beside it, weights.safetensors holds `encoder.*`, the objective's other tensors, and `features.N.*`.
    """

    KIND: ClassVar[str] = "model"
    FILE: ClassVar[str] = "model.json"
    VERSION: ClassVar[int] = 3

    #: A hash of the weights and of all settings that decide what they compute.
    fingerprint: Fingerprint
    method: str
    options: dict[str, Any]
    encoder: dict[str, Any]
    fanout: list[int]
    #: The width of the encoder's input, and of an embedding.
    width_in: PositiveInt
    width: PositiveInt
    #: The features that the model has a map for: `features.N.*` belongs to the N-th.
    spaces: list[FeatureSpace]
    edge_features: FeatureSpace | None = None
    #: The width to which SVD projects the features, if it does. Only such a model can be fitted to other features.
    svd: PositiveInt | None = None
    inputs: Inputs = "scaled"
    #: The width of the structure vectors, if there are any. Those of a store are in structure/FINGERPRINT/.
    structure: PositiveInt | None = None
    #: How many of them join features that are missing or weak in the encoder's input, if any do.
    input_structure: PositiveInt | None = None
    #: The most columns in the joint projection of a node's views, which representation/FINGERPRINT/ holds for a store.
    #: A model of format version 1 or 2 has none. It saves no representation, and propagates with every step.
    projection: PositiveInt | None = PROJECTION
    borrowed: BorrowedRepresentation | None = None
    #: The training schedule, with the seed and the sampler.
    schedule: dict[str, Any] = Field(default_factory=dict)
    stores: list[StoreReference] = Field(default_factory=list)
    workers: int = 1
    device: str = "cpu"
    #: The seconds that the first worker spent to sample, fetch, compute and synchronise.
    seconds: dict[str, float] = Field(default_factory=dict)
    #: The `layout` of the store, for a model of a typed or timed graph. Its weights have `inputs.*` for `features.*`.
    layout: Fingerprint | None = None
    #: The time of the latest rows that the model may have seen, if its store is timed.
    until: int | None = None

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        return {"projection": None} | with_added_options(content, ADDED_PRETRAINING_OPTIONS)

    @property
    def edge_width(self) -> int:
        return self.edge_features.width if self.edge_features else 0


class ArrayRecord(Document):
    """The description of a saved array. Beside it, the files part-N.parquet have a row for each node of a store."""

    KIND: ClassVar[str] = "array"
    FILE: ClassVar[str] = "array.json"

    store: Fingerprint
    #: A hash of all that the values depend on.
    fingerprint: Fingerprint
    #: The number of rows in each file.
    parts: list[NonNegativeInt]
    width: PositiveInt
    dtype: Dtype

    @classmethod
    def of(cls, manifest: Manifest, fingerprint: str, width: int, dtype: Dtype, **fields: Any) -> Self:
        """Return the record of an array whose files match the parts of a store."""
        parts = [part.nodes for part in manifest.parts]
        return cls(store=manifest.fingerprint, fingerprint=fingerprint, parts=parts, width=width, dtype=dtype, **fields)

    @property
    def nodes(self) -> int:
        return sum(self.parts)


class StructureRecord(ArrayRecord):
    """The description of a store's structure vectors. In format version 1, the files were part-N.safetensors."""

    KIND: ClassVar[str] = "structure"
    FILE: ClassVar[str] = "structure.json"
    VERSION: ClassVar[int] = 2

    seed: int
    #: τ, which is added to every degree.
    regulariser: float
    #: The eigenvalue of each column, in descending order.
    eigenvalues: list[float]
    #: How far the vectors are from being eigenvectors, as `StructureSolver` measures it. It is 0 if that is unknown.
    residual: float = 0.0

    @classmethod
    def migrated(cls, content: dict[str, Any], version: int) -> dict[str, Any]:
        if version > 1 or not (isinstance(content.get("nodes"), int) and isinstance(content.get("eigenvalues"), list)):
            return content
        added = {"fingerprint": digest(content), "width": len(content["eigenvalues"]), "dtype": "float32"}
        full, rest = divmod(content.pop("nodes"), STRUCTURE_ROWS_IN_VERSION_1)
        return content | added | {"parts": [STRUCTURE_ROWS_IN_VERSION_1] * full + [rest] * bool(rest)}


class RepresentationRecord(Document):
    """The description of a store's saved representation.

    Beside it, statistics.safetensors holds what was fitted to the store, and each array has a folder of its name.
    """

    KIND: ClassVar[str] = "representation"
    FILE: ClassVar[str] = "representation.json"

    store: Fingerprint
    #: The names of the segments that the store had. Any others hold rows that were appended later.
    segments: list[str]
    arrays: dict[Annotated[str, Field(pattern=r"^\w+$")], ArrayRecord]


class CheckpointRecord(Document):
    """The description of one checkpoint of a training run."""

    KIND: ClassVar[str] = "checkpoint"
    FILE: ClassVar[str] = "checkpoint.json"

    step: int


class RunRecord(Document):
    """The record of what `distgp run` has done in a folder. It is rewritten after each stage."""

    KIND: ClassVar[str] = "run"
    FILE: ClassVar[str] = "run.json"

    job: str = ""
    #: For each stage, the paths of the latest job's results: relative to the folder, or absolute.
    outputs: dict[str, list[str]] = Field(default_factory=dict)
    #: For each output that was begun, a hash of the inputs and settings that it is made from.
    signatures: dict[str, str] = Field(default_factory=dict)
    #: For each stage, how long it took when it last ran.
    seconds: dict[str, float] = Field(default_factory=dict)


def migrated_job(recorded: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that an interrupted job has recorded, under today's names."""
    return recorded | {"sampler": "keyed"} if recorded.get("sampler") == "torch" else recorded


def is_version_1_job(recorded: dict[str, Any], identity: dict[str, Any], given: Iterable[str]) -> bool:
    """Return whether format version 1 recorded this interrupted job, and the present command repeats it.

    Args:
        recorded: The settings in the job's folder. Version 1 lacked some of today's.
        identity: The settings of the present command, resolved with the defaults of version 1.
        given: The settings that the user has named. One that version 1 lacked makes it another job.
    """
    added = identity.keys() - recorded.keys()
    is_same = migrated_job(recorded).items() <= identity.items()
    return bool(recorded and added) and is_same and added.isdisjoint(given)
