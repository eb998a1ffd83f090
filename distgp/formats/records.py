"""The JSON records of saved models, checkpoints and runs. Reading them needs no torch."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from distgp.config import Config
from distgp.formats.manifest import FeatureSpace
from distgp.io.document import Document, Fingerprint

#: The form in which an encoder gets the node features.
Inputs = Literal["scaled", "raw", "constant", "propagated", "counts"]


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


class ModelRecord(Document):
    """The description of a saved model.

    Beside it, weights.safetensors holds `encoder.*`, the objective's other tensors, and `features.N.*`.
    """

    KIND: ClassVar[str] = "model"
    FILE: ClassVar[str] = "model.json"
    VERSION: ClassVar[int] = 2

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
        return with_added_options(content, ADDED_PRETRAINING_OPTIONS)

    @property
    def edge_width(self) -> int:
        return self.edge_features.width if self.edge_features else 0


class StructureRecord(Document):
    """The description of a store's structure vectors.

    Beside it, the files part-N.safetensors hold `vectors`, with a row for each node in internal order.
    """

    KIND: ClassVar[str] = "structure"
    FILE: ClassVar[str] = "structure.json"

    store: Fingerprint
    nodes: PositiveInt
    seed: int
    #: τ, which is added to every degree.
    regulariser: float
    #: The eigenvalue of each column, in descending order.
    eigenvalues: list[float]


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
