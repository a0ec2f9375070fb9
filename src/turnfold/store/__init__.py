"""Where events are kept: the only room with SQL, one implementation for SQLite and PostgreSQL.

`database` hands out connections, `journal` is one conversation's log and views, `codec` turns
events into bytes, and `search` keeps the full-text index.
"""
