"""Recorded runs: reading their files, and measuring what turnfold would have done for them.

`files` turns a file into text and finds the JSON in it. `transcripts` recognises what that holds,
with `drafts` for API requests, `agents` for the coding agents' own formats and `exports` for ours.
`measures` replays a run and scores its prompts: `tariffs` says what each costs, and `needs` what it
should have held.
"""
