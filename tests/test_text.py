import pytest

from turnfold.text import without_colours


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\x1b[31mFAILED\x1b[0m a.py::\x1b[1mtest_login\x1b[0m", "FAILED a.py::test_login"),
        ("\x1b[38;2;1;2;3mone\x1b[K\r\n\x1b[?25ltwo\rthree", "one\r\ntwo\rthree"),
        ("test ... \x1b[32mok\x1b(B\x1b[m", "test ... ok"),
        ("see \x1b]8;;file:///a.py\x1b\\a.py\x1b]8;;\x1b\\ now", "see a.py now"),
        ("[31m is no code, nor is \\x1b[0m", "[31m is no code, nor is \\x1b[0m"),
    ],
)
def test_escape_codes_go_and_all_else_stays(written, shown):
    assert without_colours(written) == shown
