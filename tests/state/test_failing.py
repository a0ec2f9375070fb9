import pytest

from turnfold.state.failing import error_of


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
