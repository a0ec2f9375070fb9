"""The HTTP server: the API, the proxy and the inspector, behind one guard.

`app` puts them together and `listener` runs them. `guard` refuses those whom `access` does not
know, `monitor` logs and counts requests, and `opened` holds the conversations that the API and
the inspector share. Only this package needs the `server` extra.
"""
