"""Items and budgets shared by conversations.

`items` has the values and what makes one valid, `budgets` the operations, and `source` puts a
project into the prompts of its conversations.
"""

from turnfold.projects.budgets import (
    add_items,
    calculate_budget,
    delete_project,
    get_item,
    list_projects,
    remove_item,
    set_budget,
    update_item,
)
from turnfold.projects.items import (
    AddedItems,
    BudgetExceededError,
    ContextBudget,
    ContextItem,
    DuplicateItemError,
    ProjectSummary,
)

__all__ = [
    "AddedItems",
    "BudgetExceededError",
    "ContextBudget",
    "ContextItem",
    "DuplicateItemError",
    "ProjectSummary",
    "add_items",
    "calculate_budget",
    "delete_project",
    "get_item",
    "list_projects",
    "remove_item",
    "set_budget",
    "update_item",
]
