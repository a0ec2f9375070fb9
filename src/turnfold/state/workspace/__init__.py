"""The workspace: the files, sandbox and services that a model would otherwise have to guess.

`facts` is what is recorded. `uploads`, `sniffing`, `tables` and `entries` make facts of what the
caller gives. `describing` and `recovery` put them into words, and `ids` keeps internal ids out.
"""

from turnfold.state.workspace.source import WorkspaceSource
from turnfold.state.workspace.workspace import Workspace

__all__ = ["Workspace", "WorkspaceSource"]
