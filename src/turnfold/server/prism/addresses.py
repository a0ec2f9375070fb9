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
    if name in (".", ".."):  # a browser resolves these, however they are escaped
        return address("/conversations/", name=name, **query)
    return address(f"/conversations/{segment(name)}", **query)


def project_url(name: str) -> str:
    return f"/projects/{segment(name)}"
