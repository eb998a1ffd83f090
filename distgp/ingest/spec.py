"""What the user gave `shard` to read, and how they want it read. The fields are explained in its settings."""

from typing import Any, Literal

from distgp.config import Config

LabelType = Literal["auto", "class", "number"]
#: What becomes of a feature value that is blank or NaN.
Missing = Literal["error", "mean", "zero"]

#: The inputs that describe nodes. The first that is given, other than labels, lists all the nodes.
NODE_INPUTS = ("nodes", "features", "texts", "labels")
EDGE_INPUTS = ("edges", "hold_out")
INPUTS = (*EDGE_INPUTS, *NODE_INPUTS, "graphs")


class InputSpec(Config):
    """Its inputs may be large objects, so it stays in the driver."""

    kinds: tuple[str, str] | None = None
    src: str | None = None
    dst: str | None = None
    id: str | None = None
    graph: str | None = None
    weight: str | None = None
    text: str | None = None
    smiles: str | None = None
    label: list[str] | None = None
    feature_columns: list[str] | None = None
    ignore: list[str] | None = None
    label_type: LabelType = "auto"
    missing: Missing = "error"
    unknown: Literal["error", "skip", "add"] = "error"
    header: bool | None = None
    encoding: str | None = None
    text_model: str = ""
    directed: bool | None = None

    dataset: Any = None
    root: str | None = None
    edges: Any = None
    hold_out: list[Any] | None = None
    nodes: Any = None
    features: Any = None
    texts: Any = None
    labels: Any = None
    graphs: Any = None

    def read_options(self) -> dict[str, Any]:
        """All but the inputs, as JSON values."""
        return self.model_dump(mode="json", exclude={"dataset", "root", *INPUTS})
