"""`jit`, `execute`, `ask`, tools and contexts, with a scripted model and the real kernel."""

import ast
import asyncio
import dataclasses
import datetime
from pathlib import Path
from typing import Literal

import pytest

import turnfold
from tests.support.planners import python
from tests.support.standin import Call
from turnfold import runtime as module
from turnfold.runtime import CodeError, Runtime, get_runtime


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def double(n: int) -> int:
    await asyncio.sleep(0)
    return n * 2


def said(context):
    return [(m.role, m.text) for m in context.messages if m.role != "system"]


@pytest.mark.parametrize("format", ["openai", "anthropic"])
def test_jit_keeps_failed_code_out_of_main(start, sandbox, tmp_path, format):
    (tmp_path / "sales.csv").write_text("n\n1\n2\n")
    replies = [python("open('sale.csv')"), "```python\nprint(len(open('sales.csv').read()))\n```"]
    runtime = start(replies, format=format, sandbox=sandbox)
    (path,) = runtime.upload(tmp_path / "sales.csv")
    assert runtime.jit("How long is it?") == "6"
    assert f"The file is at {path}" in runtime.provider.requests[1].text
    assert said(runtime.CTX["main"]) == [("user", "How long is it?"), ("assistant", "6")]
    ((name, attempt),) = runtime.get_temp_contexts().items()
    assert name.startswith("_temp_jit_")
    assert any("FileNotFoundError" in text for _, text in said(attempt))


def test_jit_returns_only_text_when_its_code_shows_an_image(start, sandbox):
    code = "display({'image/png': 'iVBORw0KGgo='}, raw=True)"
    assert start([code], sandbox=sandbox).jit("Draw") == "[Files saved: plot_1.png]"


def test_jit_gives_up_with_the_last_error(start, sandbox):
    runtime = start(["", "1 / 0"], sandbox=sandbox)
    with pytest.raises(CodeError, match=r"2 attempts.*_temp_jit_.*ZeroDivisionError"):
        runtime.jit("Divide", attempts=2)
    assert runtime.conversation.is_new


def test_execute_records_the_call_with_its_result_or_error(start):
    runtime = start([], tools=[add, double])
    assert runtime.execute(add, a=2, b=3) == 5
    assert runtime.execute("double", n=4) == 8
    with pytest.raises(TypeError):
        runtime.execute("add", a=None)
    with pytest.raises(turnfold.NotFound, match="add, double"):
        runtime.execute("triple")
    messages = said(runtime.conversation)
    assert messages[:2] == [("assistant", 'add({"a": 2, "b": 3})'), ("tool", "5")]
    assert len(messages) == 6
    assert runtime.conversation.messages[-1].is_error


def test_execute_takes_any_function_and_any_values(start):
    runtime, thing = start([]), object()
    assert [runtime.execute(lambda tool: tool, tool=thing) for _ in range(5)] == [thing] * 5
    assert runtime.execute(lambda table: len(table), table={(1, 2): 3}) == 1


def test_async_tools_work_inside_an_event_loop_and_inside_each_other(start):
    async def quadruple(n: int) -> int:
        return get_runtime().execute(double, n=n) * 2

    async def main():
        return start([]).execute(quadruple, n=1)

    assert asyncio.run(main()) == 4


def test_a_tools_schema_and_arguments_follow_its_types(start):
    @dataclasses.dataclass
    class Stop:
        day: datetime.date

    def book(stops: list[Stop], schema: Literal["bus", "train"] = "bus", note=None) -> str:
        """Book a trip."""
        return f"{stops[0].day:%A} by {schema}"

    calls = [
        Call("book", {"stops": [{"day": "2024-01-01"}]}),
        Call("book", {"stops": [], "schema": "boat", "extra": 1}),
        Call("double", {"n": "4"}),
        Call("fly"),
    ]
    runtime = start([calls, "Booked."], tools=[book, double])
    runtime.run("Book it")
    request = runtime.provider.requests[-1]
    function = request.body["tools"][-2]["function"]
    assert (function["description"], function["parameters"]["required"]) == (
        "Book a trip.",
        ["stops"],
    )
    good, bad, coerced, unknown = request.results
    assert (good, coerced) == ("Monday by bus", "8")
    assert "schema: Input should be 'bus' or 'train'; extra: Extra inputs" in bad
    assert "The tools are: book, double." in unknown


def test_a_tool_reaches_the_running_runtime_and_its_contexts(start):
    async def consult(question: str) -> str:
        module.no_context().user("a side note")
        return f"{get_runtime().ask(question)} {module.get_full_context()[1].content}"

    runtime = start([Call("consult", {"question": "Why?"}), "Because.", "Done."], tools=[consult])
    assert runtime.run("Consult").steps == 3
    assert runtime.provider.requests[-1].results == ["Because. Consult"]
    assert list(runtime.CTX) == ["main", "_tmp_0", "_tmp_1"]
    assert said(runtime.CTX["_tmp_1"]) == [("user", "Why?"), ("assistant", "Because.")]


def test_the_modules_names_follow_the_with_block():
    with Runtime(lambda prompt, schema: "Scripted.", sandbox=False) as runtime:
        assert get_runtime() is runtime
        runtime.ask("Hello", "side")
        assert module.CTX["side"] is module.get_context("side")
        assert module.get_context_names() == ["main", "side"]
        assert module.get_temp_contexts() == {}
        assert "other" not in module.CTX
    with pytest.raises(turnfold.NotFound, match="No runtime is running"):
        get_runtime()


def test_code_reads_the_same_contexts_and_values_as_they_stand(start, sandbox):
    runtime = start([], sandbox=sandbox)
    values = runtime.conversation.values
    runtime.no_context().user("aside")

    def evaluate(code):
        return runtime.execute("run_python", code=f"print({code})")

    assert evaluate("values.get('day', 'unset'), list(get_temp_contexts())") == "unset ['_tmp_0']"
    values.add("day", None)
    values.add("day", datetime.date(2024, 1, 1))
    assert evaluate("values.get('day').year, values.get_history('day')[0]") == "2024 None"
    assert evaluate("CTX['_tmp_0'].messages[0].content, get_context().name") == "aside main"
    assert evaluate("get_full_context()[1].context, get_context_names()[0]") == "_tmp_0 main"
    with pytest.raises(CodeError, match="KeyError"):
        evaluate("get_context('other')")
    with pytest.raises(CodeError, match="EOFError"):
        evaluate("input()")


def test_file_tools_page_through_text_and_register_what_they_write(start, sandbox):
    runtime = start([], sandbox=sandbox)
    runtime.execute("write_file", path="notes/long.txt", content="é" * 20_000 + "the end")
    assert runtime.execute("read_file", path="notes/long.txt").endswith("offset=20000.]")
    assert runtime.execute("read_file", path="notes/long.txt", offset=20_000) == "the end"
    (made,) = runtime.conversation.workspace.to_dict()["artifacts"]
    assert runtime.execute("list_files") == made["path"]
    with pytest.raises(PermissionError):
        runtime.execute("write_file", path="../out.txt", content="")


@pytest.mark.parametrize(
    "content", [b"PK\x03\x04\0\0", b"%PDF-1.4 plain", "café".encode("cp1252"), "a".encode("utf-16")]
)
def test_a_file_that_is_not_text_is_never_read_as_text(start, sandbox, content):
    (sandbox.folder / "file.png").write_bytes(content)
    with pytest.raises(ValueError, match=r"not UTF-8 text\. Open it with run_python"):
        start([], sandbox=sandbox).execute("read_file", path="file.png")


def test_each_artifact_is_described_and_a_plot_by_its_title(start, sandbox):
    code = """import matplotlib.pyplot as plt
plt.plot([1, 2]); plt.title("Saved"); plt.savefig("saved.jpg"); plt.close()
plt.plot([1, 3]); plt.title("Both"); plt.savefig("both.png"); plt.show()
plt.plot([1, 4]); plt.xlabel("age"); plt.ylabel("fare"); plt.show()
open("table.csv", "w").close()"""
    runtime = start([python(code), "Drawn."], sandbox=sandbox)
    runtime.run("Draw it all")
    artifacts = runtime.conversation.workspace.to_dict()["artifacts"]
    assert {artifact["name"]: artifact["description"] for artifact in artifacts} == {
        "saved.jpg": "Saved",
        "both.png": "Both",
        "plot_1.png": "fare by age",
        "table.csv": "Made for: Draw it all",
    }


@pytest.mark.parametrize(
    "misuse",
    [
        lambda start: start([], parallel=0),
        lambda start: start([], tools=[add, add]),
        lambda start: start([], tools=["add"]),
        lambda start: start([], tools=[lambda: 1]).run("Go"),
        lambda start: start([], tools={"odd": lambda a, /: 1}).run("Go"),
        lambda start: start([]).run(" "),
        lambda start: Runtime(object()),
        lambda start: Runtime(print, "a name"),
    ],
)
def test_misuse_is_refused_clearly(start, misuse):
    with pytest.raises(turnfold.InvalidInput):
        misuse(start)


def test_the_runtime_uses_only_public_names():
    plumbing = {("turnfold.text", "without_colours"), ("turnfold.formats.registry", "usage_of")}
    plumbing |= {("turnfold.errors", name) for name in ("needs_extra", "missing_extra")}
    plumbing |= {("turnfold.store.files", name) for name in ("make_folder", "write_whole")}
    plumbing |= {("turnfold.conversation.port", "Port")}
    allowed = {("turnfold", name) for name in turnfold.__all__} | plumbing
    nodes = [
        node
        for path in Path(module.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    imported = {
        (node.module, alias.name)
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("turnfold")
        for alias in node.names
        if not node.module.startswith("turnfold.runtime")
    }
    private = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("_")]
    assert imported <= allowed
    assert {ast.unparse(n.value) for n in private if not n.attr.startswith("__")} == {"self"}
