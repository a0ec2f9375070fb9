import pytest

from turnfold.calls.outcomes import error_of, verdict


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("Traceback (most recent call last):\n  File 'a'\nKeyError: 'x'", ["KeyError: 'x'"]),
        ("Error: no such table\nCould not go on", ["Error: no such table"]),
        ("building\nfatal:\nno branch\nexit code 128", ["fatal: no branch"]),
        ("error: a warning only\nexit code 0", []),
        ('{"error": null, "rows": 3}', []),
        ('{"error": "", "rows": 3}', []),
        ("a\nb\nThe parser could not be faster.", []),
    ],
)
def test_a_plain_failure_is_named_by_its_most_telling_line(text, error):
    assert error_of(text, False) == error


def test_a_mention_of_failure_counts_only_on_request():
    text = "collected 3 items\n\n1 failed, 2 passed"
    assert error_of(text, False) == []
    assert error_of(text, False, by_mention=True) == ["1 failed, 2 passed"]


@pytest.mark.parametrize(
    ("text", "flagged", "expected"),
    [
        ("..F\n=== 1 failed, 2 passed ===\nexit code 0", False, ("failed", "1 failed, 2 passed")),
        ("...\n\x1b[32m3 passed\x1b[0m in 1s", False, ("passed", "3 passed in 1s")),
        ("Tests: 0 failed, 4 passed", False, ("passed", "Tests: 0 failed, 4 passed")),
        ("Traceback (most recent call last):\nKeyError: 1", False, ("failed", "KeyError: 1")),
        ("# tests 5\n# pass 3\n# fail 2", False, ("failed", "# fail 2")),
        ("# pass 3\n# fail 0", False, ("passed", "# pass 3")),
        ('{"passed": 3, "failed": 2}', False, ("failed", '{"passed": 3, "failed": 2}')),
        ("exit code 0", False, ("passed", "")),
        (
            f"Output: fine\nError: (none)\nExit Code: 0\n{'Signal: (none) ' * 5}",
            False,
            ("passed", ""),
        ),
        (
            f"{'Wall time: 1 s ' * 5}\nProcess exited with code 1\n{'succeeded ' * 9}\nerror TS2",
            False,
            ("failed", "error TS2"),
        ),
        ("42", False, ("unclear", "")),
        ("[turnfold notice] No result: outcome unknown.", True, ("unclear", "")),
    ],
)
def test_a_checks_verdict(text, flagged, expected):
    assert verdict(text, flagged) == expected
