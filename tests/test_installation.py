"""`.ci/check-wheel` follows this advice in real environments. These cover its other forms."""

import json
import shlex
import subprocess
import sys
import sysconfig

import pytest

from turnfold.installation import install_command, program

METADATA = """Metadata-Version: 2.4
Name: turnfold
Version: 0.1.0
Requires-Dist: rich>=13
Requires-Dist: mcp; extra == 'mcp'
Requires-Dist: fastapi>=0.115; extra == 'server'
Requires-Dist: uvloop; (sys_platform != 'win32') and extra == 'server'
"""
GIT = {"url": "https://example.com/turnfold", "vcs_info": {"vcs": "git", "commit_id": "abc"}}


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(origin):
        folder = tmp_path / "turnfold-0.1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(METADATA)
        if origin:
            (folder / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(sys, "prefix", str(tmp_path))

    return install


def words():
    return shlex.split(install_command("server"))


def test_a_copy_from_git_is_extended_from_the_same_commit(installed):
    installed(GIT)
    assert words()[-1] == "turnfold[server] @ git+https://example.com/turnfold@abc"


def test_an_editable_copy_stays_editable(installed, tmp_path):
    (clone := tmp_path / "my clone").mkdir()
    installed({"url": clone.as_uri(), "dir_info": {"editable": True}})
    assert words()[-2:] == ["--editable", f"{clone}[server]"]


@pytest.mark.parametrize("origin", [None, {"url": "file:///gone/turnfold.whl"}])
def test_without_its_source_the_extras_own_packages_are_named(installed, origin):
    installed(origin)
    assert words()[-2:] == ["fastapi>=0.115", "uvloop; (sys_platform != 'win32')"]
    assert not any(word.startswith("turnfold") for word in words())


def test_a_tool_of_uv_keeps_the_extras_that_it_has(installed, tmp_path):
    installed(GIT)
    receipt = '[tool]\nrequirements = [{ name = "turnfold", extras = ["mcp"] }]'
    (tmp_path / "uv-receipt.toml").write_text(receipt)
    assert words()[:3] == ["uv", "tool", "install"]
    assert words()[3].startswith("turnfold[mcp,server] @ git+")


def test_the_program_is_named_so_that_it_runs(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert subprocess.check_output(f"{program()} --version", shell=True).startswith(b"turnfold ")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"))
    assert program() == "turnfold"
