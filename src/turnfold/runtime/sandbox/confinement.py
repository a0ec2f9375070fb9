"""The command that starts Python, inside bubblewrap where that works."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from turnfold.runtime.sandbox import PRIVATE

HOME = "/home/user"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
_SETTINGS = ("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/etc/matplotlibrc")
# Without these, Windows finds no sockets, libraries or programs.
_WINDOWS_NEEDS = ("SYSTEMROOT", "WINDIR", "COMSPEC", "PATH", "PATHEXT", "TEMP", "TMP")


@dataclass(frozen=True)
class Launch:
    """`command` ends in the interpreter. `scratch` is the kernel's own folder, as it sees it."""

    command: list[str]
    environment: dict[str, str]
    scratch: str
    confined: bool


def unconfined(folder: Path, scratch: Path) -> Launch:
    environment = _environment(str(folder), Path(sys.executable), packages(), str(scratch))
    environment["MPLCONFIGDIR"] = str(_cache_folder() / "matplotlib")
    if sys.platform == "win32":
        environment |= {name: os.environ[name] for name in _WINDOWS_NEEDS if name in os.environ}
        environment["USERPROFILE"] = str(folder)
    return Launch([sys.executable], environment, str(scratch), confined=False)


def confined(
    bwrap: str,
    folder: Path,
    scratch: Path,
    memory: int,
    read_only: Collection[Path] = (),
    fonts: Collection[Path] = (),
) -> Launch:
    """`read_only` are paths in the folder that code may not change."""
    python = Path(sys.executable).resolve()
    if not python.is_relative_to(base := Path(sys.base_prefix).resolve()):
        python = base / "bin" / "python{}.{}".format(*sys.version_info)
    known = _options(bwrap)
    command = [bwrap, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    if "--disable-userns" in known:
        command += ["--unshare-user", "--disable-userns"]
    command += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    size = ["--size", str(memory)] if "--size" in known else []
    command += [*size, "--tmpfs", "/tmp", *size, "--tmpfs", "/dev/shm"]
    # Not the whole prefix, which may be a project or a home folder.
    needed = [python, base / "lib", base / "lib64", *packages()]
    for path in [*map(Path, (*_SYSTEM, *_SETTINGS)), *needed]:
        command += ["--ro-bind-try", str(path), str(_inside(path))]
    command += ["--symlink", str(_inside(python)), "/run/bin/python"]
    command += ["--symlink", str(_inside(python)), "/run/bin/python3"]
    command += ["--bind", str(scratch), "/run/kernel", "--bind", str(folder), HOME]
    if (prefix := Path(sys.prefix).resolve()).is_relative_to(folder) and prefix != folder:
        # What is written to a project's virtual environment would later run unconfined.
        read_only = [*read_only, prefix]
    outermost = [p for p in read_only if not any(above in read_only for above in p.parents)]
    # A folder that is a mount cannot be renamed, which would make room for a writable double.
    pinned = {above for path in outermost for above in path.parents if folder in above.parents}
    for path in sorted({*pinned, *outermost}):
        how = "--bind" if path in pinned else "--ro-bind"
        command += [how, str(path), f"{HOME}/{path.relative_to(folder)}"]
    for path in fonts:
        command += ["--ro-bind-try", str(path), f"/tmp/matplotlib/{path.name}"]
    if (folder / PRIVATE).is_dir():
        command += ["--tmpfs", f"{HOME}/{PRIVATE}"]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", HOME, str(_inside(python))]
    seen = [_inside(path) for path in packages()]
    environment = _environment(HOME, Path("/run/bin/python"), seen, "/tmp")
    if _inside(base) != base:
        environment["LD_LIBRARY_PATH"] = str(_inside(base / "lib"))
    return Launch(command, environment, "/run/kernel", confined=True)


def find_bubblewrap() -> str | None:
    """Its path, if it can start Python here. Many containers and some systems forbid it."""
    bwrap = shutil.which("bwrap")
    return bwrap if bwrap and _works(bwrap) else None


@cache
def font_list(bwrap: str) -> list[Path]:
    """Matplotlib's list of fonts, which takes seconds to build, so it is built once and kept.

    No model's code has a hand in it, or one conversation could pass text to another.
    """
    with suppress(PackageNotFoundError, OSError, subprocess.SubprocessError):
        kept = _cache_folder() / f"fonts-{version('matplotlib')}"
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=kept.parent) as draft:
                _run(bwrap, Path(draft), "import matplotlib.font_manager", f"{HOME}/fonts")
                Path(draft, "fonts").rename(kept)
        return list(kept.glob("fontlist-*.json"))
    return []


def packages() -> list[Path]:
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [Path(path).resolve() for path in (*own, *site.getsitepackages()) if Path(path).is_dir()]


@cache
def _works(bwrap: str) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _run(bwrap, Path(scratch), "pass")
        except (OSError, subprocess.SubprocessError):
            return False
    return True


def _run(bwrap: str, folder: Path, code: str, matplotlib_folder: str = "") -> None:
    launch = confined(bwrap, folder, folder, 2**26)
    command = [*launch.command, "-c", code]
    environment = launch.environment | {"MPLCONFIGDIR": matplotlib_folder}
    subprocess.run(command, env=environment, capture_output=True, timeout=120, check=True)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "turnfold")


@cache
def _options(bwrap: str) -> list[str]:
    return subprocess.run([bwrap, "--help"], capture_output=True, text=True).stdout.split()


def _inside(path: Path) -> Path:
    """Where the sandbox sees a path. It moves only if the work folder would cover it."""
    return Path(f"/run/host{path}") if path.is_relative_to(HOME) else path


def _environment(home: str, python: Path, packages: list[Path], scratch: str) -> dict[str, str]:
    return {
        "HOME": home,
        "USER": "user",
        "LANG": "C.UTF-8",
        "PATH": f"{python.parent}:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": os.pathsep.join(map(str, packages)),
        "PYTHONNOUSERSITE": "1",
        "PYTHONUTF8": "1",
        # Python would take the compiled file for current after an edit within the same second.
        "PYTHONDONTWRITEBYTECODE": "1",
        "IPYTHONDIR": f"{scratch}/ipython",
        "MPLCONFIGDIR": f"{scratch}/matplotlib",
        "XDG_CACHE_HOME": f"{scratch}/cache",
        "XDG_DATA_HOME": f"{scratch}/data",
        # Each thread of these reserves buffers that count against the memory limit.
        "OPENBLAS_NUM_THREADS": "2",
        "OMP_NUM_THREADS": "2",
    }
