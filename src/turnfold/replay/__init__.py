"""Recorded runs: reading their files, and measuring what turnfold would have done for them.

`files` is the one place that decodes a file. `transcripts` recognises what it holds, with `agents`
for the coding agents' own formats and `exports` for ours. `measures` scores the prompts that
`policies` build.
"""
