"""`turnfold wrap`, with small scripts in the place of the clients. The model is scripted."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import turnfold
from tests.support.standin import StandIn
from turnfold import InvalidInput
from turnfold.cli.clients import CHATGPT, Launch, point

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
CLIENT = """
import json, os, sys, urllib.request
turns = json.loads(sys.argv[1])
for key in ("first", "refreshed"):
    turns.append({"role": "user", "content": key})
    body = json.dumps({"model": "gpt-5", "messages": turns}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    request = urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"})
    turns.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
print(json.dumps(turns))
sys.exit(7)
"""
WAITING = """
import signal, sys
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
print("ready", flush=True)
sys.stdin.read()
"""


def wrapping(folder, script, *arguments, env=None, **options):
    command = [sys.executable, "-m", "turnfold", "wrap", "--store", folder / "s.db", sys.executable]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    line = [*command, "--", "-c", script, *arguments]
    return subprocess.Popen(
        line, cwd=folder, env=os.environ | (env or {}), text=True, **pipes, **options
    )


def test_a_command_is_one_caller_through_new_keys_and_a_resume_and_keeps_its_status(tmp_path):
    turns = "[]"
    with StandIn() as provider:
        for token in ("", "the-users-own"):  # with one set, the URL carries a token of its own
            env = {"OPENAI_BASE_URL": provider.openai_url, "TURNFOLD_TOKEN": token}
            with wrapping(tmp_path, CLIENT, turns, env=env) as process:
                turns, said = process.communicate()
            assert process.returncode == 7, said
            assert said.startswith("turnfold: 2 model calls: ")
            assert "0 folds" in said and "serve --store" in said

    assert [request.path for request in provider.requests] == ["/v1/chat/completions"] * 4
    (name,) = turnfold.conversations(tmp_path / "s.db")
    assert len(turnfold.open(name, store=tmp_path / "s.db").messages) == 8


@posix
def test_signals_reach_the_client_once_and_its_death_is_the_status(tmp_path):
    with wrapping(tmp_path, WAITING, start_new_session=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        process.terminate()
        assert (process.wait(60), process.stdout.read()) == (128 + signal.SIGTERM, "")


@pytest.fixture
def pointed(tmp_path, monkeypatch):
    """`pointed(*command, files=, upstream=, **environment)`, in a project below a new home."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def run(*command, files=None, upstream=None, **environment):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8-sig")
        home = {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", home | environment)
            point(launch := Launch(list(command), "http://proxy", upstream, tmp_path))
        assert all((tmp_path / n).read_text("utf-8-sig") == t for n, t in (files or {}).items())
        return launch

    return run


def test_claude_is_chained_to_the_url_in_its_settings_and_keeps_those_on_its_command_line(pointed):
    files = {".claude/settings.json": '{"env": {"ANTHROPIC_BASE_URL": "https://gateway"}}'}
    given = '{"model": "opus", "env": {"A": "1"}}'

    launch = pointed("claude", "--settings", given, "-p", "Hi", files=files, no_proxy="a.b")

    assert launch.upstreams == {"anthropic_base_url": "https://gateway"}
    _, flag, file, *rest = launch.command
    env = {"A": "1", "ANTHROPIC_BASE_URL": "http://proxy/via/anthropic_base_url"}
    assert (flag, rest) == ("--settings", ["-p", "Hi"])
    assert json.loads(Path(file).read_text()) == {"model": "opus", "env": env}
    assert launch.environment["NO_PROXY"] == "a.b,127.0.0.1"


@pytest.mark.parametrize(
    ("client", "file", "text"),
    [
        ("claude", ".claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "https://theirs"}}'),
        ("gemini", ".env", "GOOGLE_GEMINI_BASE_URL=https://theirs"),
        ("python", ".env", "export OPENAI_BASE_URL='https://theirs'"),
    ],
)
def test_a_url_in_a_projects_file_must_be_confirmed(pointed, client, file, text):
    with pytest.raises(InvalidInput, match="give it as --upstream"):
        pointed(client, files={f"project/{file}": text})
    assert set(pointed(client, upstream="https://mine").upstreams.values()) == {"https://mine"}


def test_codex_is_chained_to_its_provider_or_to_the_service_of_its_login(pointed):
    assert pointed("codex").upstreams["codex login"] == CHATGPT
    files = {".codex/config.toml": '[model_providers.mine]\nbase_url = "https://gateway/v1"'}

    launch = pointed("codex", "exec", "-c", "model_provider=mine", "Hi", files=files)

    assert launch.upstreams == {"codex": "https://gateway/v1"}
    ours = 'model_providers.mine.base_url="http://proxy/via/codex"'
    assert launch.command == ["codex", "-c", "model_provider=mine", "-c", ours, "exec", "Hi"]
    with pytest.raises(InvalidInput, match="--upstream"):  # its key is not for OpenAI
        pointed("codex", "-c", "model_provider=elsewhere", files=files)
    with pytest.raises(InvalidInput, match=r"config\.toml"):
        pointed("codex", files={".codex/config.toml": "[broken"})


def test_gemini_signs_in_as_it_would_have(pointed):
    saved = {".gemini/.env": "GEMINI_API_KEY=k\nGOOGLE_GEMINI_BASE_URL = https://gateway # ours"}
    launch = pointed("gemini", files=saved)
    assert launch.upstreams["google_gemini_base_url"] == "https://gateway"
    assert launch.environment["GEMINI_CLI_AUTH_OVERRIDE"] == "gemini-api-key"

    chosen = '// mine\n{"security": {"auth": {"selectedType": "oauth-personal"}}}'
    launch = pointed("gemini", files={".gemini/settings.json": chosen})
    assert "GEMINI_CLI_AUTH_OVERRIDE" not in launch.environment
    assert launch.environment["CODE_ASSIST_ENDPOINT"].startswith("http://proxy/via/")
