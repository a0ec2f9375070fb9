"""Where events are kept: the only room with SQL, one implementation for SQLite and PostgreSQL.

`database` runs statements in sessions, over a `pool` of `link`s; `sqlite` and `postgres` are what
differs between the engines. `journal` is one conversation's log and views, `records` its rows, and
`codec` their bytes. `search` ranks what the `index` finds. `upkeep` checks, backs up and prunes.
"""
