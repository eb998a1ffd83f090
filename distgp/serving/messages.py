"""What clients send and get. The OpenAPI page is made from these."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

#: A client has this long to send its headers, as long again for its body, and as long to go on reading an answer.
CLIENT_SECONDS = 10
MAX_BODY_BYTES = 1 << 20
MAX_ITEMS = 5000
MAX_TASKS = 5000
#: Of an answer. Explaining one row may take milliseconds.
MAX_ROWS = 100_000
MAX_EXPLAINED_ROWS = 500

Text = Annotated[StrictStr, Field(max_length=10_000)]
Name = StrictInt | Text


class Item(BaseModel):
    """A node is `id`, with `kind` where there are several; a pair is `src` and `dst`; a graph is `graph`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    id: Name | None = None
    kind: Text | None = None
    src: Name | None = None
    dst: Name | None = None
    graph: Name | None = None
    time: Name | StrictFloat | None = Field(None, description="On a timed store. Default: its latest.")


class PredictRequest(BaseModel):
    """The fields mean what the flags of `distgp predict` do."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"items": [{"id": "u7"}]}]})

    items: list[Item] | None = Field(None, max_length=MAX_ITEMS, description="Only with `top` may it be left out.")
    tasks: list[Name] | None = Field(None, min_length=1, max_length=MAX_TASKS, description="Default: all.")
    label: StrictBool | Name | None = Field(None, description="Give every item this label, and its probability.")
    all_classes: StrictBool = False
    top: StrictInt | None = Field(None, ge=1, le=MAX_ROWS, description="So many best items for each task and class.")
    explain: StrictBool = False
    skip_unknown: StrictBool = False


class Predictions(BaseModel):
    predictions: list[dict[str, Any]] = Field(description="The rows of `distgp predict`.")


class TaskSummary(BaseModel):
    task: Name
    level: str
    kind: str | None = Field(description="In linked tables: the one that it is about.")
    classes: list[Name] | None = Field(description="None for a regression.")
    labelled: int
    reliable: bool | None


class Tasks(BaseModel):
    tasks: list[TaskSummary]


class Health(BaseModel):
    status: str = "ok"
    version: str = Field(description="Changes once an append or an update has been taken up.")
    outdated: bool = Field(description="Whether taking one up has failed, so that earlier answers are still given.")


class Problem(BaseModel):
    detail: str
