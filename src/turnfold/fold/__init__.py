"""Building prompts. Values in, a decision out: no I/O, no clock, no knowledge of state.

`steps` repairs a history into whole steps, and `policy` grows a prompt by them while they fit. Then
`folding` makes a new one: `brief`, `digest` and the newest steps, shortened by `clip` if need be.
`showing` turns a decision back into messages. All that the model reads is in `wording`.
"""
