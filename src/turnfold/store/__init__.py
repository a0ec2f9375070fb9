"""Where events are kept: the only room with SQL, one implementation for SQLite and PostgreSQL.

`database` runs statements in sessions, over a `pool` of `link`s; `sqlite` and `postgres` are what
differs between the engines. `journal` is one conversation's log, `records` its rows, `codec` their
bytes and `views` what is derived from them. `search` ranks what the `index` finds. `upkeep` checks,
backs up and prunes.
"""
