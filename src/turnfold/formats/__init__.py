"""Providers' shapes, in and out.

`reading` recognises what was appended, and `parsing` turns it into parts. Each provider's module
has a writer that makes a request of repaired messages, sending what is its own as it came.
"""
