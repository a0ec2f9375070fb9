"""Building prompts. Values in, a decision out: no I/O, no clock, no knowledge of state.

`steps` repairs a history into whole steps. `policy` either grows a prompt by some of them, or
folds: `brief`, then `digest`, then the newest steps, shortened by `clip` where they must be.
`showing` turns a decision back into messages. All that the model reads is in `wording`.
"""
