"""Providers' shapes, in and out.

`reading` turns whatever was appended into parts. Each provider's module has a writer that turns
repaired messages into a request, sending what is its own as it came and translating the rest.
"""
