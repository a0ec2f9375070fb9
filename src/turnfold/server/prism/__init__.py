"""Prism, the inspector: pages that show exactly what a model saw, and why.

Every page is rendered here, from Jinja templates that escape all recorded text. The scripts in
`assets` only fetch those pages and merge them in, and make changes through the HTTP API.
"""
