"""Recorded runs: reading their files, and measuring what turnfold would have done for them.

`decoding` is the one place that turns a file into text, and `files` finds the JSON in it.
`transcripts` recognises what that holds, with `agents` for the coding agents' own formats and
`exports` for ours. `measures` scores the prompts that `policies` build.
"""
