"""One account of what a tool call did, for the loops, the excerpts and the ledger.

`effects` reads the call: what it reads and writes, and whether it is a check. `outcomes` reads its
result: whether it failed, and with which error. Neither knows any particular tool. They go by what
names, arguments and results look like, so a script can always change more than they see.
"""
