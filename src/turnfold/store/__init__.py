"""Where events are kept: the only room with SQL, one implementation for SQLite and PostgreSQL.

`database` runs statements in sessions, over its `connections`; `sqlite` and `postgres` are what
differs between the engines. `journal` is one conversation's log, `records` its rows, `codec` their
bytes and `views` what is derived from them. `search` ranks what an `index` finds. `catalog` lists
conversations, `erasure` deletes them and `scrub` wipes their traces from a file. `upkeep` checks,
backs up and prunes.
"""
