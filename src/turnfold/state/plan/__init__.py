"""The plan: a goal, its tasks and their subtasks, and where each context stands in them.

`tree` has the events and what they add up to, and `progress` reads it. `plan` makes every change,
after `drafts` has checked new subtasks. `nodes` are the objects that users hold. `compact` and
`source` are what the model sees.
"""

from turnfold.state.plan.actions import Action
from turnfold.state.plan.nodes import Goal, Subtask, Task
from turnfold.state.plan.plan import Plan
from turnfold.state.plan.source import PlanSource

__all__ = ["Action", "Goal", "Plan", "PlanSource", "Subtask", "Task"]
