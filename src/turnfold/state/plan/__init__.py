"""The plan: a goal, its tasks and their subtasks, and where each context stands in them.

`tree` derives it from `events`. `plan` has the public methods, which `building` and `working` carry
out. `nodes` are what users hold. `compact` and `source` are what the model sees.
"""

from turnfold.state.plan.actions import Action
from turnfold.state.plan.nodes import Goal, Subtask, Task
from turnfold.state.plan.plan import Plan
from turnfold.state.plan.source import PlanSource

__all__ = ["Action", "Goal", "Plan", "PlanSource", "Subtask", "Task"]
