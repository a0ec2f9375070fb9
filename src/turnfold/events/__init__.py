"""The log's vocabulary.

`log` says what an event, a view and a log are. `core` has the events that every conversation
writes; each kind of state defines its own. `sources` is how state reaches a prompt.

Events are the stored format: a field can be added with a default, but never renamed or removed.
"""
