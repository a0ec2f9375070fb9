import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.runs import as_lines, chat_run, saved
from turnfold import InvalidInput
from turnfold.replay import files
from turnfold.replay.transcripts import read_transcript, transcripts_in

RUN = chat_run(2)
LINES = as_lines(RUN)
PRETTY = json.dumps(RUN, indent=2, ensure_ascii=False)

SAVED_AS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with a mark": lambda text: text.encode("utf-16"),
    "utf-16 little-endian": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n\t\n"),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzipped utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


def problem(folder, content):
    with pytest.raises(InvalidInput) as caught:
        read_transcript(saved(folder, content))
    return str(caught.value).removeprefix(str(folder / "run.json"))


@pytest.mark.parametrize("text", [LINES, PRETTY], ids=["lines", "json"])
@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, way):
    transcript = read_transcript(saved(tmp_path, SAVED_AS[way](text)))
    assert [message.original for message in transcript.messages] == RUN


def test_files_that_were_joined_with_their_marks_read_as_one(tmp_path):
    joined = as_lines(RUN[:3]).encode("utf-8-sig") + as_lines(RUN[3:]).encode("utf-8-sig")
    assert len(read_transcript(saved(tmp_path, joined)).messages) == len(RUN)


def test_unicode_line_separators_inside_text_do_not_end_a_line(tmp_path):
    message = {"role": "user", "content": "a\u2028b\x85c"}
    (read,) = read_transcript(saved(tmp_path, as_lines([message]))).messages
    assert read.original == message


def test_a_last_line_cut_at_any_byte_is_named_as_cut_short(tmp_path):
    last = {"role": "assistant", "content": 'é "\\ \x01', "n": [-1.5e-20, True, None], "o": {}}
    tail = json.dumps(last, ensure_ascii=False).encode()
    for length in range(1, len(tail)):
        found = problem(tmp_path, LINES.encode() + tail[:length])
        assert found.startswith(f", line {len(RUN) + 1}: ")
        assert "cut short" in found


def test_a_line_cut_in_the_middle_of_a_file_is_named_and_not_the_next_one(tmp_path):
    first, second, *rest = LINES.splitlines()
    for length in range(2, len(second)):
        found = problem(tmp_path, "\n".join([first, second[:length], *rest]))
        assert found.startswith(", line 2: this line is cut short")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", " is empty."),
        (b" \n", " is empty."),
        (LINES + "Traceback (most recent call last):\n", ", line 8: this is not JSON."),
        (LINES + "\0" * 50, ", line 8: the file ends in NUL bytes"),
        (PRETTY.replace('"Be careful."', '"Be careful.",'), ", line 5: this is not JSON."),
        (PRETTY[:-40], f", line {PRETTY[:-40].rstrip().count(chr(10)) + 1}: the last line is cut"),
        (LINES.encode("cp1252"), ", line 2: byte 0xe9 is not UTF-8. Save it as UTF-8."),
        (LINES.encode("utf-16")[:-3], ", line 7: the file ends in the middle of a character"),
        (gzip.compress(LINES.encode())[:-20], " is a damaged or incomplete gzip file"),
        (b"PK\x03\x04....", " is a zip archive."),
        (b"SQLite format 3\0\xf8", " is a database."),
        (LINES + "[" * 100_000, ", line 8: this is nested deeper than the limit of 100 levels."),
        (LINES + '{"n": ' + "9" * 5_000 + "}", ", line 8: a number has too many digits."),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) and value[0] in ", " else "",
)
def test_a_broken_file_names_the_line_and_the_cause(tmp_path, content, expected):
    assert problem(tmp_path, content).startswith(expected)


def test_a_bad_message_is_named_by_its_line_and_field(tmp_path):
    run = [*RUN[:2], {"role": "robot", "content": "x"}]
    assert problem(tmp_path, "\n" + as_lines(run)).startswith(", line 4: message.role is 'robot'")
    body = {"model": "m", "messages": run}
    assert problem(tmp_path, body).startswith(", line 12: messages[2].role is 'robot'")


def test_a_file_is_refused_when_it_unpacks_to_more_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1_000)
    assert "over the limit of 1,000 bytes" in problem(tmp_path, gzip.compress(b" " * 100_000))
    assert "over the limit of 1,000 bytes" in problem(tmp_path, b" " * 1_001)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidInput, match=r"gone\.json cannot be read: No such file"):
        read_transcript(tmp_path / "gone.json")


KEYS = "role content type message payload messages input system tools history trajectory action"
KEYS += " tool_calls response choices trajectory_format id uuid format record_type output"
WORDS = "user assistant tool response_item session_meta mini-swe-agent-1 turnfold-export text"
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", *WORDS.split()]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=12,
)


@settings(max_examples=200)
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_any_json_is_read_or_refused_with_the_name_of_its_file(values):
    try:
        transcripts = transcripts_in(files.values_in(files.File("any.jsonl", as_lines(values))))
    except InvalidInput as error:
        assert str(error).startswith("any.jsonl")
    else:
        assert all(transcript.messages for transcript in transcripts)
