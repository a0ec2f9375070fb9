"""Advice for an error, from what the workspace knows.

A rule takes the `Case` and what one exception says, and gives `Advice` if the error is of its kind.
"""

from turnfold.state.workspace.failures import statements
from turnfold.state.workspace.recovery import columns, files, limits, names
from turnfold.state.workspace.recovery.case import Advice, Case

__all__ = ["Advice", "Case", "advise"]

_RULES = (
    files.missing_file,
    names.missing_module,
    columns.unknown_column,
    files.unreadable_file,
    names.undefined_name,
    limits.out_of_memory,
    limits.out_of_time,
    limits.no_permission,
)


def advise(case: Case) -> Advice | None:
    for said in statements(case.error):
        for rule in _RULES:
            if advice := rule(case, said):
                return advice
    return None
