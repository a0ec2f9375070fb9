"""Providers' shapes, in and out.

Each provider has one module, with a `Provider` that `registry` lists. No other room names a
provider: it asks the registry, or reads the neutral facts that parsing has set on a message.
Real histories mix formats, so what several have in common is in `blocks`, `tools` and the bases.
"""
