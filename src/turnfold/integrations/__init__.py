"""Ways in for agent frameworks. Each public module needs its own extra, and imports only that.

The framework decides what the history is, and turnfold decides what fits. `setup` finds the context
that a run belongs to. `mirror` makes that context match each request, and gives the prompt back as
the framework's own objects. Each adapter hooks into its framework, and its `_messages` module
translates.
"""
