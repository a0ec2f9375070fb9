"""What is stored is found by name, whichever module defines it and whenever that is imported."""

import pkgutil
import subprocess
import sys
from collections import Counter
from importlib import import_module

import turnfold
from turnfold.events.log import Event, View


def every(base):
    for module in pkgutil.walk_packages(turnfold.__path__, "turnfold."):
        if not any(word in module.name for word in ("__main__", "integrations", "sandbox")):
            import_module(module.name)
    found = base.__subclasses__()
    for kind in found:
        found += kind.__subclasses__()
    return {kind for kind in found if kind.__module__.startswith("turnfold.")}


def test_no_two_views_share_the_name_that_their_snapshots_go_by():
    names = Counter(kind.__name__ for kind in every(View))
    assert names["History"] and [name for name, times in names.items() if times > 1] == []


def test_each_topic_is_whole_once_its_home_is_imported():
    stored = [kind for kind in every(Event) if "." in str(kind.__struct_config__.tag)]
    topics = Counter(kind.topic() for kind in stored)
    script = """
import os, sys, typing
from turnfold.events.topics import event_type
for topic in sys.argv[1:]:
    if not os.fork():  # so that no topic is helped by another's imports
        print(topic, len(typing.get_args(event_type(topic))) or 1, flush=True)
        os._exit(0)
    os.wait()
"""
    lines = subprocess.check_output([sys.executable, "-c", script, *topics], text=True).splitlines()
    assert {topic: int(count) for topic, count in map(str.split, lines)} == topics
