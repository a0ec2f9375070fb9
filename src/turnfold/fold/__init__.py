"""Building prompts. Values in, a decision out: no I/O, no clock, no knowledge of state.

`steps` repairs a history into whole steps. `decision` grows a prompt by them while they fit and
that pays, and else asks `layout` for a fold: the standing context, the `thread` (made of `notes`),
the `ledger`, `excerpts`, and the newest steps, shortened by `clip` if need be. `pages` reads web
pages by their text, and `entries` turns the result back into messages. All that the model reads is
in `wording`, and every number in `tuning`.
"""
