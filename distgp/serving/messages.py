"""The bodies of requests and responses, from which the OpenAPI page is made."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

#: The seconds that a client gets to send its headers, again to send its body, and again to read more of an answer.
CLIENT_SECONDS = 10
MAX_BODY_BYTES = 1 << 20
MAX_ITEMS = 5000
MAX_TASKS = 5000
#: The most classes in a question in words, and the most new texts. The text model needs milliseconds for each.
MAX_CLASSES = 256
MAX_TEXTS = 256
#: The most rows in an answer. Explained answers have a lower limit, because one row may take milliseconds.
MAX_ROWS = 100_000
MAX_EXPLAINED_ROWS = 500

Text = Annotated[StrictStr, Field(max_length=10_000)]
Name = StrictInt | Text


class Item(BaseModel):
    """A node (`id`, and `kind` if there are several node types), a pair (`src` and `dst`), or a graph (`graph`).

    On a store with text, it may instead be a new `text`.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    id: Name | None = None
    kind: Text | None = None
    src: Name | None = None
    dst: Name | None = None
    graph: Name | None = None
    text: Text | None = None
    time: Name | StrictFloat | None = Field(None, description="Default: the store's latest time.")


class PredictRequest(BaseModel):
    """A request for predictions. Its fields mean the same as the flags of `distgp predict`."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"items": [{"id": "u7"}]}]})

    items: list[Item] | None = Field(None, max_length=MAX_ITEMS, description="Required unless `top` is given.")
    tasks: list[Name] | None = Field(None, min_length=1, max_length=MAX_TASKS, description="Default: all.")
    classes: Annotated[list[Text] | dict[Text, Text], Field(min_length=1, max_length=MAX_CLASSES)] | None = Field(
        None, description="Ask in words, in place of the saved tasks: names, or names with their descriptions."
    )
    label: StrictBool | Name | None = Field(None, description="Report the probability of this label.")
    all_classes: StrictBool = False
    top: StrictInt | None = Field(None, ge=1, le=MAX_ROWS, description="List this many best items per task and class.")
    explain: StrictBool = False
    skip_unknown: StrictBool = False


class Predictions(BaseModel):
    predictions: list[dict[str, Any]] = Field(description="The rows of `distgp predict`.")


class TaskSummary(BaseModel):
    task: Name
    level: str
    kind: str | None = Field(description="The linked table that the task is about, if any.")
    classes: list[Name] | None = Field(description="None for a regression.")
    labelled: int
    reliable: bool | None


class Tasks(BaseModel):
    tasks: list[TaskSummary]


class Health(BaseModel):
    status: str = "ok"
    version: str = Field(description="A hash that changes once an append or an update has been loaded.")
    outdated: bool = Field(description="Whether loading a change has failed, so that the answers are from before it.")


class Problem(BaseModel):
    detail: str
