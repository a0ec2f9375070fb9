"""Where each page is. A name is one segment of a path, whatever it holds."""

from urllib.parse import quote, urlencode


def segment(name: str) -> str:
    return quote(name, safe="")


def address(path: str, **query: object) -> str:
    given = {key: value for key, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def conversation_url(name: str, **query: object) -> str:
    if query.get("context") == "main":
        del query["context"]
    return _named("/conversations/", name, query)


def project_url(name: str) -> str:
    return _named("/projects/", name, {})


def _named(path: str, name: str, query: dict[str, object]) -> str:
    if name in (".", ".."):  # a browser resolves these, however they are escaped
        return address(path, name=name, **query)
    return address(path + segment(name), **query)
