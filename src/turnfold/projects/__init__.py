"""Items and budgets shared by conversations."""
