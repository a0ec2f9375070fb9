"""Names for a run and for its work folder."""

import hashlib
import re
from pathlib import Path


def default_folder(name: str) -> Path:
    """A conversation's own work folder. Any name gives a safe one, and no two share it."""
    plain = re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,80}", name)
    return Path(".turnfold", "work", name if plain else name_for(name))


def name_for(text: str, *more: str) -> str:
    words = "-".join(re.findall(r"[a-z0-9]+", text[:200].lower()))[:40].strip("-")
    digest = hashlib.sha256(ascii([text, *more]).encode()).hexdigest()[:8]
    return f"{words or 'run'}-{digest}"
