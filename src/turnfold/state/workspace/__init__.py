"""The workspace: the files, sandbox and services that a model would otherwise have to guess.

`facts` is what is recorded. `uploads` and `entries` make facts of what the caller gives, and `disk`
keeps them true. `layouts` and `cells` learn how a file must be read. `description` puts the facts
into words, with no internal `ids`, and `advice` brings them to bear on `failures`.
"""

from turnfold.state.workspace.source import WorkspaceSource
from turnfold.state.workspace.workspace import Workspace

__all__ = ["Workspace", "WorkspaceSource"]
