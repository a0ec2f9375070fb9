import json

import pytest

from turnfold.calls.effects import effect_of

PATCH = "*** Begin Patch\n*** Update File: a/x.py\n@@\n-1\n+2\n*** Add File: b/x.py\n+3"


def effect(name, arguments):
    return effect_of(name, arguments if isinstance(arguments, str) else json.dumps(arguments))


@pytest.mark.parametrize(
    ("name", "arguments", "written"),
    [
        ("change", {"path": "a.py", "old_text": "1", "new_text": "2"}, ["a.py"]),
        ("mcp__files__write_file", {"path": "n.md", "content": "hi"}, ["n.md"]),
        ("move_file", {"source": "a.txt", "destination": "b.txt"}, ["a.txt", "b.txt"]),
        ("NotebookEdit", {"notebook_path": "n.ipynb", "new_source": "x"}, ["n.ipynb"]),
        ("editor", {"command": "insert", "path": "a.py", "insert_line": 1}, ["a.py"]),
        ("str_replace_editor", {"command": "view", "path": "a.py"}, []),
        ("search_files", {"path": "src", "text": "needle"}, []),
        ("apply_patch", PATCH, ["a/x.py", "b/x.py"]),
        ("shell", {"command": ["apply_patch", PATCH]}, ["a/x.py", "b/x.py"]),
        ("shell", {"command": ["bash", "-lc", "cd lib && echo 1 >> x.py"]}, ["lib/x.py"]),
        ("sh", {"cmd": "cat <<'E' > t.py\nif a > b: pass\nE\npython t.py 2>&1"}, ["t.py"]),
        ("sh", {"cmd": "sed -i 's/a > b/c/' x.c y.c; ls > /dev/null"}, ["x.c", "y.c"]),
        ("sh", {"cmd": "grep '>' x.c | tee out.log"}, ["out.log"]),
        ("sh", {"cmd": "python - <<E\np = 'm.py'\nopen(p, 'w').write(s)\nE"}, ["m.py"]),
        ("python", {"code": "df = df[df.a > df.b]\ndf.to_csv('out.csv')"}, ["out.csv"]),
        ("edit_file", {"path": "a.py", "edits": [], "dryRun": True}, []),
        ("fs_write", {"target": "a.py", "body": "x"}, ["a.py"]),
        ("move_file", {"from": "a.py", "to": "b.py"}, ["a.py", "b.py"]),
        ("update_deployment", {"target": "prod"}, []),
        ("shell", {"argv": ["sed", "-i", "s/a/b/", "a.py"]}, ["a.py"]),
        ("sh", {"cmd": "echo 1 | sudo tee a.conf; bash -c 'echo 2 > b.txt'"}, ["a.conf", "b.txt"]),
        ("sh", {"cmd": "curl -s -o a.json https://example.org"}, ["a.json"]),
        ("send_mail", {"attachment_path": "report.pdf", "text": "Hello"}, []),
        ("send_mail", {"to": "a@example.com", "text": "Hello"}, []),
    ],
)
def test_the_files_that_a_call_writes(name, arguments, written):
    found = effect(name, arguments)
    assert list(found.writes) == written
    assert not (written and found.looks)


@pytest.mark.parametrize(
    ("command", "check", "looks"),
    [
        ("cd app && CI=1 npm run test 2>&1 | tail -5", "npm run test (in app)", False),
        ("python -m pytest tests/a.py", "python -m pytest tests/a.py", False),
        ("cat tests/test_a.py | grep check", "", True),
        ("git diff && sed -n 1,9p build.py", "", True),
        ("npm install jest", "", False),
        ("grep \"open('out.csv', 'w')\" .", "", True),
        ("git commit -m 'Fix the test'", "", False),
        ("cat $(rm -rf x)", "", False),
    ],
)
def test_checks_and_commands_that_only_look(command, check, looks):
    found = effect("bash", {"command": command})
    assert (found.check, found.looks) == (check, looks)


def test_order_spacing_and_commentary_do_not_tell_calls_apart():
    one = effect("run", '{"b": 1, "a": 2, "thought": "Hm."}')
    assert one.arguments == effect("run", '{"a":2,"b":1}').arguments


def test_only_a_question_to_the_user_is_answered_by_the_user():
    asking = ("AskUserQuestion", "ask_followup_question", "ask_operator", "request_confirmation")
    others = ("perplexity_ask", "wiki_ask_question", "get_confirmation", "request_approval_status")
    assert [name for name in (*asking, *others) if effect(name, {}).asks_user] == list(asking)
