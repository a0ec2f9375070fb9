"""The HTTP server: the API, the proxy and the inspector, behind one guard.

`app` puts them together and `listening` runs them. `guard` decides who is let in, and `opened`
holds the conversations that all three share. Only this package needs the `server` extra.
"""
