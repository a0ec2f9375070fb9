"""A module that cannot be imported, or a name that is not defined."""

import re
import sys

from turnfold.state.workspace.describing import listed
from turnfold.state.workspace.facts import File, split_name
from turnfold.state.workspace.recovery.case import LIST_WIDTH, Advice, Case
from turnfold.state.workspace.recovery.nearest import MOST_CANDIDATES, nearest_name

_MODULES = {
    "scikit-learn": "sklearn",
    "scikit-image": "skimage",
    "pillow": "PIL",
    "opencv-python": "cv2",
    "pyyaml": "yaml",
    "beautifulsoup4": "bs4",
    "python-docx": "docx",
    "python-dateutil": "dateutil",
    "pymupdf": "fitz",
}
_IMPORTS = {
    "pd": "import pandas as pd",
    "np": "import numpy as np",
    "plt": "import matplotlib.pyplot as plt",
    "sns": "import seaborn as sns",
    "px": "import plotly.express as px",
    "Image": "from PIL import Image",
    "Path": "from pathlib import Path",
}
_NO_MODULE = re.compile(
    r"(?:No module named|Missing optional dependency|`Import) ['\"]?([\w-]{1,100})"
)
_UNDEFINED = re.compile(r"name '(\w{1,100})' is not defined")


def missing_module(case: Case, said: str) -> Advice | None:
    if not (found := _NO_MODULE.search(said)):
        return None
    wanted, installed = found[1], _installed(case)
    package = next((name for name, module in _MODULES.items() if module == wanted), wanted)
    if not installed:
        return Advice([], f"The module {wanted} is missing. Run: pip install {package}")
    listing = f"Installed packages: {listed(installed, LIST_WIDTH)}"
    if wanted in installed.values():
        return Advice([listing], "Check the module's full name. Its package is listed.")
    spellings = installed | {module: module for module in installed.values()}
    near, sure = nearest_name(wanted, list(spellings))
    if sure and package == wanted:
        return Advice([f"Use: import {spellings[near[0]]}"], "The module's name was wrong.")
    return Advice(
        [f"{package} is not installed.", listing],
        "Use an installed package or the standard library, or install it with pip.",
    )


def _installed(case: Case) -> dict[str, str]:
    """The sandbox's packages without their versions, and the module that each is imported as."""
    given = case.facts.sandbox.get("packages", ())
    packages = (re.split(r"[^\w.-]", str(package))[0] for package in given)
    return {name: _MODULES.get(name.lower(), name.replace("-", "_")) for name in packages}


def undefined_name(case: Case, said: str) -> Advice | None:
    if not (found := _UNDEFINED.search(said)):
        return None
    name, files = found[1], case.suspects(case.facts.files)
    if name in _IMPORTS or name in sys.stdlib_module_names:
        return _missing_import(case, _IMPORTS.get(name, f"import {name}"), files)
    stems = {split_name(file.name)[0]: file for file in files}
    near, sure = nearest_name(re.sub(r"^df_|_(?:df|data)$", "", name), list(stems))
    meant = [stems[near[0]]] if sure else [f for f in files if f" {name} = " in case.load_line(f)]
    if not meant:
        return Advice([], f"{name} is not defined. Define it first, or correct its spelling.")
    action = "That name is not defined. Load the data first, in the same code."
    return Advice(case.how_to_load(meant), action)


def _missing_import(case: Case, line: str, files: list[File]) -> Advice:
    module = line.split()[1].partition(".")[0]
    loads_a_file = any(line in case.load_line(file) for file in files[-MOST_CANDIDATES:])
    if loads_a_file or module in _installed(case).values():
        return Advice([f"Add: {line}"], "An import is missing. Run the code again with it.")
    return Advice([], f"An import is missing. Add: {line}")
