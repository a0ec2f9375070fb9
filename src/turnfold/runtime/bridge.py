"""Letting code in the sandbox read the conversation's contexts and values, as they stand.

The code asks through Jupyter's `input()` channel, so it needs neither a network nor the store.
It tells the titles of its plots in the same way. Questions are JSON. Only answers are pickled,
and only the sandbox unpickles.
"""

import base64
import json
import pickle
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from turnfold import Conversation, Message
from turnfold.conversation.port import Port

_MARK = "\0turnfold"
SETUP = f"""
def _turnfold():
    import base64, collections.abc, contextlib, functools, hashlib, importlib.machinery
    import json, os, pathlib, pickle, sys, threading, types

    def ask(*question):
        reply = input({_MARK!r} + json.dumps(question, default=list))
        worked, answer = pickle.loads(base64.b64decode(reply))
        if not worked:
            raise LookupError(answer)
        return answer

    class Context:
        def __init__(self, name="main"):
            self.name = name
        messages = property(lambda self: ask("messages", self.name))
        __repr__ = lambda self: f"<Context {{self.name!r}}>"

    class Contexts(collections.abc.Mapping):
        def __getitem__(self, name):
            if name not in ask("names"):
                raise KeyError(name)
            return Context(name)
        __iter__ = lambda self: iter(ask("names"))
        __len__ = lambda self: len(ask("names"))

    def tell_title(figure, file):
        titles = [text.get_text() for text in figure.texts]
        for axes in figure.axes:
            labels = " by ".join(filter(None, [axes.get_ylabel(), axes.get_xlabel()]))
            titles.append(axes.get_title() or axes.get_title("left") or labels)
        shown = hasattr(file, "getvalue")
        key = hashlib.sha256(file.getvalue()).hexdigest() if shown else pathlib.Path(file).stem
        ask("title", key, "; ".join(filter(None, titles)))

    def watch_plots(canvas, owner=(os.getpid(), threading.get_ident())):
        @functools.wraps(print_figure := canvas.print_figure)
        def watched(self, filename, *args, **options):
            result = print_figure(self, filename, *args, **options)
            if owner == (os.getpid(), threading.get_ident()):  # no other may use the channel
                with contextlib.suppress(Exception):
                    tell_title(self.figure, filename)
            return result
        canvas.print_figure = watched

    class OnImport:  # Matplotlib is slow to load, so it is watched only once code has asked for it.
        def find_spec(self, name, path, target=None):
            if name == "matplotlib.backend_bases":
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda m: (load(m), watch_plots(m.FigureCanvasBase))
                return spec

    sys.meta_path.insert(0, OnImport())
    contexts = Contexts()
    return dict(
        CTX=contexts,
        get_context=lambda name="main": contexts[name],
        get_context_names=lambda: ask("names"),
        get_temp_contexts=lambda: {{name: Context(name) for name in ask("temporary")}},
        get_full_context=lambda names=None: ask("timeline", names),
        values=types.SimpleNamespace(
            get=lambda key, default=None: [default, *ask("history", key)][-1],
            get_history=lambda key: ask("history", key),
        ),
    )

# As builtins, they come back when code has used one of the names and deleted it.
vars(__import__("builtins")).update(_turnfold())
del _turnfold
"""
_NOBODY = "\x04"
"""Makes a plain `input()` raise EOFError."""


def answer(conversation: Conversation, titles: dict[str, str], prompt: str) -> str:
    """`titles` gains those of plots: by the stem of a saved one, or the SHA-256 of a shown one."""
    if not prompt.startswith(_MARK):
        return _NOBODY
    try:
        match json.loads(prompt[len(_MARK) :]):
            case ["title", str(key), str(title)]:
                titles[key], found = title, None
            case question:
                found = _look_up(conversation, question)
        reply = pickle.dumps((True, found))
    except Exception as error:
        reply = pickle.dumps((False, str(error)))
    return base64.b64encode(reply).decode()


def _look_up(conversation: Conversation, question: Any) -> Any:
    contexts, values = conversation.contexts, conversation.values
    may_read = Port(conversation).may_read
    match question:
        case ["names"]:
            return contexts.get_context_names()
        case ["temporary"]:
            return list(contexts.get_temp_contexts())
        case ["timeline", names]:
            return _plain(filter(may_read, contexts.get_full_context(names)))
        case ["messages", str(name)] if name in contexts.get_context_names():
            return _plain(filter(may_read, contexts.get_context(name).messages))
        case ["history", str(key)]:
            return values.get_history(key)
    raise LookupError("The conversation has no such thing to read.")


def _plain(messages: Iterable[Message]) -> list[SimpleNamespace]:
    fields = ("role", "content", "text", "context", "timestamp", "ref", "is_error")
    return [SimpleNamespace(**{name: getattr(m, name) for name in fields}) for m in messages]
