"""A conversation's workspace: its files, its sandbox and its other entries."""

from typing import Annotated, Literal, get_args

from msgspec import Meta
from msgspec.structs import asdict
from pydantic.alias_generators import to_camel

from turnfold.messages import Json
from turnfold.server.api.endpoints import Body, Reply, Routes
from turnfold.server.api.parameters import (
    TheConversation,
)

route = Routes("/api/conversations/{name}/workspace", "workspace")

Kind = Literal["artifacts", "analyses", "databases", "apis", "models"]
Fields = Annotated[Json, Meta(examples=[{"name": "chart.png", "summary": "Sales by month"}])]

# Entries may have any fields, such as a model's metrics, so only the known ones are respelled.
_TO_CAMEL = {
    each: to_camel(each) for each in ("env_var", "model_type", "python_version", "saved_path")
}
_TO_SNAKE = {camel: snake for snake, camel in _TO_CAMEL.items()}


class File(Reply):
    """`load` is a line of Python that reads it, and `state` what has become of it on the disk."""

    name: str
    path: str
    type: str
    size: int | None
    columns: list[str]
    load: str
    notes: list[str]
    sheets: list[Json]
    state: str


class Workspace(Reply):
    """`text` is what a model is shown."""

    text: str
    sandbox: Json
    files: list[File]
    artifacts: list[Json]
    analyses: list[Json]
    databases: list[Json]
    apis: list[Json]
    models: list[Json]
    wrong_path_errors: int
    recovered: int


class Upload(Body):
    # The library's `source` and `path` are left out: it would read the server's own files.
    filename: str
    size: int | None = None
    type: str | None = None
    file_id: str | None = None


class Placed(Reply):
    """Where in the sandbox to copy each file."""

    paths: list[str]


class Advice(Reply):
    advice: str


@route("GET")
def get_workspace(conversation: TheConversation) -> Workspace:
    """Get all that the workspace holds"""
    workspace = conversation.workspace
    known, text = workspace.to_dict(), workspace.generate_system_context()
    known["sandbox"] = _spelled(known["sandbox"], _TO_CAMEL)
    for kind in get_args(Kind):
        known[kind] = [_spelled(entry, _TO_CAMEL) for entry in known[kind]]
    return Workspace.of(workspace.get_summary() | known, text=text)


@route("DELETE")
def reset_workspace(conversation: TheConversation) -> None:
    """Clear the workspace"""
    conversation.workspace.reset()


@route("POST", "/files")
def add_files(conversation: TheConversation, *, files: list[Upload]) -> Placed:
    """Register uploaded files by name"""
    return Placed(conversation.workspace.update_uploaded_files(map(asdict, files)))


@route("PATCH", "/sandbox")
def update_sandbox(conversation: TheConversation, *, body: Fields) -> None:
    """Describe the sandbox, with any of `folder`, `pythonVersion`, `limits` and `packages`"""
    conversation.workspace.update_sandbox(_spelled(body, _TO_SNAKE))


@route("POST", "/recovery")
def advise_on_error(conversation: TheConversation, *, error: str) -> Advice:
    """Get advice on an error's text, such as a traceback, from what is known"""
    return Advice(conversation.workspace.generate_error_recovery_context(error))


@route("POST", "/entries/{kind}")
def add_entry(conversation: TheConversation, kind: Kind, *, body: Fields) -> None:
    """Record an artifact, an analysis, a database, an API or a trained model

    Artifacts take `name`, `type`, `path`, `description`; analyses `type`, `summary`; databases
    `name`, `type`, `connection`, `tables`, `envVar`; APIs `service`, `endpoint`, `usage`, `envVar`;
    models `modelType`, `features`, `savedPath` and any metrics.
    """
    workspace = conversation.workspace
    methods = {
        "artifacts": workspace.add_generated_artifact,
        "analyses": workspace.record_analysis,
        "databases": workspace.add_database_connection,
        "apis": workspace.add_api_credential,
        "models": workspace.record_model_training,
    }
    methods[kind](_spelled(body, _TO_SNAKE))


def _spelled(fields: Json, spellings: dict[str, str]) -> Json:
    return {spellings.get(name, name): value for name, value in fields.items()}
