"""The workspace."""

from typing import Annotated, Literal

from fastapi import Path
from msgspec import Meta
from msgspec.structs import asdict

from turnfold.messages import Json
from turnfold.server.api.routing import Body, Done, Reply, Routes
from turnfold.server.api.scope import CONVERSATION, Name
from turnfold.server.opened import Opened

route = Routes(CONVERSATION + "/workspace", "workspace")

Kind = Literal["artifacts", "analyses", "databases", "apis", "models"]
Fields = Annotated[Json, Meta(examples=[{"name": "chart.png", "summary": "Sales by month"}])]

# Entries may have any fields, such as a model's metrics, so only the known ones are respelled.
_TO_CAMEL = {
    "env_var": "envVar",
    "model_type": "modelType",
    "python_version": "pythonVersion",
    "saved_path": "savedPath",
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


class Uploads(Body):
    files: list[Upload]


class Placed(Reply):
    """Where in the sandbox to copy each file."""

    paths: list[str]


class Failure(Body):
    """An error's text, such as a traceback."""

    error: str


class Advice(Reply):
    advice: str


@route("GET")
def get_workspace(opened: Opened, name: Name) -> Workspace:
    """Get all that the workspace holds"""
    workspace = opened.existing(name).workspace
    known, summary = workspace.to_dict(), workspace.get_summary()
    text = workspace.generate_system_context()
    files, sandbox = list(map(File.picked, known.pop("files"))), known.pop("sandbox")
    entries = {kind: [_spelled(e, _TO_CAMEL) for e in listed] for kind, listed in known.items()}
    return Workspace.picked(
        summary, **entries, text=text, files=files, sandbox=_spelled(sandbox, _TO_CAMEL)
    )


@route("DELETE")
def reset_workspace(opened: Opened, name: Name) -> Done:
    """Clear the workspace"""
    opened.existing(name).workspace.reset()
    return Done()


@route("POST", "/files")
def add_files(opened: Opened, name: Name, body: Uploads) -> Placed:
    """Register uploaded files by name"""
    return Placed(opened.existing(name).workspace.update_uploaded_files(map(asdict, body.files)))


@route("PATCH", "/sandbox")
def update_sandbox(opened: Opened, name: Name, body: Fields) -> Done:
    """Describe the sandbox

    Any of `folder`, `pythonVersion`, `limits` and `packages`.
    """
    opened.existing(name).workspace.update_sandbox(_spelled(body, _TO_SNAKE))
    return Done()


@route("POST", "/recovery")
def advise_on_error(opened: Opened, name: Name, body: Failure) -> Advice:
    """Get advice on an error, from what is known"""
    return Advice(opened.existing(name).workspace.generate_error_recovery_context(body.error))


@route("POST", "/entries/{kind}")
def add_entry(opened: Opened, name: Name, kind: Annotated[Kind, Path()], body: Fields) -> Done:
    """Record an artifact, an analysis, a database, an API or a trained model

    Artifacts take `name`, `type`, `path`, `description`; analyses `type`, `summary`; databases
    `name`, `type`, `connection`, `tables`, `envVar`; APIs `service`, `endpoint`, `usage`, `envVar`;
    models `modelType`, `features`, `savedPath` and any metrics.
    """
    workspace = opened.existing(name).workspace
    methods = {
        "artifacts": workspace.add_generated_artifact,
        "analyses": workspace.record_analysis,
        "databases": workspace.add_database_connection,
        "apis": workspace.add_api_credential,
        "models": workspace.record_model_training,
    }
    methods[kind](_spelled(body, _TO_SNAKE))
    return Done()


def _spelled(fields: Json, spellings: dict[str, str]) -> Json:
    return {spellings.get(name, name): value for name, value in fields.items()}
