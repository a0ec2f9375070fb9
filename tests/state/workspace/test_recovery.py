"""The errors here are real ones, raised by running code against real files."""

import json
import re
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import turnfold
from tests.support.wrong_paths import trials

ID = "550e8400-e29b-41d4-a716-446655440000"
SALES = "Region,Revenue,Unit Price\nNorth,10,2\nSouth,20,4\n"


@pytest.fixture
def sales(upload):
    return upload(f"{ID}__sales.csv", SALES)


def raised(code, **names):
    with pytest.raises(Exception) as caught:
        exec(code, {"pd": pd, "np": np, **names})
    return caught.value


def advise(workspace, code, **names):
    """The advice, which must be the same for the exception and for its traceback."""
    error = raised(code, **names)
    advice = workspace.generate_error_recovery_context(error)
    assert workspace.generate_error_recovery_context(
        "".join(traceback.format_exception(error))
    ) == (advice)
    return advice


def follow(advice):
    exec(re.search(" with: (.*)", advice)[1], made := {})
    return made["df"]


def step(conversation, code):
    """Runs a scripted call, and returns its result as the next prompt shows it."""
    conversation.assistant("", [{"name": "python", "arguments": {"code": code}}])
    conversation.dispatch(conversation.pending_calls[0], lambda _, a: exec(a["code"], {"pd": pd}))
    return conversation.prompt().to_openai()["messages"][-1]["content"]


@pytest.mark.parametrize(
    "code",
    [
        f"pd.read_csv('/nowhere/{ID}__sales.csv')",
        "pd.read_csv('SALES.CSV')",
        "pd.read_excel('nowhere/sales.xlsx')",
        "pd.read_parquet('sales.parquet')",
        "pd.read_json('sales.json')",
        "np.loadtxt('slaes.csv')",
        r"open('C:\\nowhere\\sale.csv')",
        "try: open('sales')\nexcept OSError as e: raise RuntimeError('no data') from e",
    ],
)
def test_a_missing_file_gets_its_path_and_a_line_that_runs(workspace, upload, sales, code):
    upload("costs.csv", "a,b\n1,2\n")
    advice = advise(workspace, code)
    assert advice.startswith(f"The file is at {sales}\n")
    assert follow(advice)["Revenue"].sum() == 30
    assert ID not in advice


def test_shell_coloured_and_wrapped_errors_are_understood(workspace, sales, tmp_path):
    shell = subprocess.run(["cat", "Sales.csv"], cwd=tmp_path, capture_output=True, text=True)
    plain = "".join(traceback.format_exception(raised("open('Sales.csv')")))
    coloured = plain.replace("FileNotFoundError", "\x1b[0;31mFileNotFoundError\x1b[0m")
    for error in (shell.stderr, coloured, json.dumps({"stdout": "", "stderr": plain})):
        assert f"The file is at {sales}" in workspace.generate_error_recovery_context(error)


@pytest.mark.parametrize("wrong", ["sales.csv", "sales_2025.csv", "data.csv", "sales_202.csv"])
def test_when_unsure_it_lists_and_does_not_guess(workspace, upload, wrong):
    paths = [upload(f"sales_{year}.csv", SALES) for year in (2023, 2024)]
    advice = advise(workspace, f"pd.read_csv({wrong!r})")
    assert all(f"- {path}" in advice for path in paths)
    assert "The file is" not in advice
    assert "read_csv" not in advice


@pytest.mark.parametrize("wrong", ["nowhere/sales.png", "sales.py", "sales.pkl"])
def test_a_namesake_of_another_sort_is_only_a_candidate(workspace, sales, wrong):
    assert advise(workspace, f"open({wrong!r})").startswith(f"The closest files are:\n- {sales}")


def test_a_known_file_that_is_not_there_is_not_called_a_wrong_path(workspace):
    (path,) = workspace.update_uploaded_files(["sales.csv"])
    assert "never copied" in advise(workspace, f"pd.read_csv({path!r})")


def test_artifacts_are_found_too(workspace, sandbox):
    workspace.add_generated_artifact(path="plots/trend.png")
    assert f"is at {sandbox}/plots/trend.png" in advise(workspace, "open('trend.png')")


def test_the_right_file_is_named_first_for_generated_wrong_paths():
    results = list(trials(turnfold.open(store=":memory:").workspace, seed=1, each=30))
    assert len(results) == 300
    assert sum(right for *_, right in results) > 0.95 * len(results)
    assert not any(re.search("[0-9a-f]{8}", advice) for _, advice, _ in results)


@pytest.mark.parametrize(
    "code",
    [
        "df['revenue']",
        "df[['Region', 'Revenu']]",
        "df[['Revenu']]",
        "df.revenue",
        "df.groupby('Region')['Revenu'].sum()",
        "df.groupby('Region')[['Revenu']].sum()",
        "df.groupby('Region').agg({'Revenu': 'sum'})",
        "df.sort_values('REVENUE')",
        "df.drop(columns=['Revenu'])",
        "df.set_index('Revenu')",
        "df.query('revenue > 1')",
        "pd.read_csv(path, usecols=['Revenu'])",
    ],
)
def test_an_unknown_column_gets_the_nearest(workspace, sales, code):
    advice = advise(workspace, code, df=pd.read_csv(sales), path=sales)
    assert advice.startswith("The column is 'Revenue', in sales.csv.")


def test_a_column_on_another_sheet_is_not_blamed_on_another_file(conversation, upload, tmp_path):
    with pd.ExcelWriter(book := tmp_path / "book.xlsx") as writer:
        pd.DataFrame({"Month": [1], "Sum": [2]}).to_excel(writer, sheet_name="All", index=False)
        goals = pd.DataFrame({"Group": [1], "Goal": [2]})
        goals.to_excel(writer, sheet_name="Goals", index=False, startrow=2)
    other, path = upload("other.csv", "Groups,n\n1,2\n"), upload("book.xlsx", book.read_bytes())
    advice = step(
        conversation, f"pd.read_csv({other!r}); pd.read_excel({path!r}, 'Goals')['Group']"
    )
    assert "'Groups'" not in advice
    assert list(follow(advice)) == ["Group", "Goal"]


def test_a_near_column_is_sure_only_in_the_one_table_in_use(conversation, workspace, upload, sales):
    costs = upload("costs.csv", "Regions,Cost\nNorth,1\n")
    workspace.update_uploaded_files(["unseen.csv"])

    def advice_after(loading):
        for code, result in ((loading, "ok"), ("df['Regon']", "KeyError: 'Regon'")):
            conversation.assistant("", [{"name": "python", "arguments": {"code": code}}])
            conversation.tool(result)
        return conversation.prompt().to_openai()["messages"][-1]["content"]

    assert "The column is 'Region', in sales.csv" in advice_after(f"df = read({sales!r})")
    assert "sales.csv" not in advice_after(f"df = read({costs!r})")
    assert "The column is" not in advice_after(f"a, df = read({sales!r}), read('unseen.csv')")
    assert "The column is" not in advice_after("df = read('elsewhere.csv')")


def test_a_bare_key_error_gets_the_known_columns_as_candidates(workspace, sales):
    advice = workspace.generate_error_recovery_context(KeyError("zzz"))
    assert "Columns of sales.csv: " in advice
    assert "The column is" not in advice


def test_a_column_like_no_other_gets_the_list(workspace, sales):
    advice = advise(workspace, "df['profit']", df=pd.read_csv(sales))
    assert advice.startswith("Columns of sales.csv: 'Region', 'Revenue', 'Unit Price'")


@pytest.mark.parametrize(
    ("name", "content", "code", "cause"),
    [
        ("a.csv", "city,n\nZürich,1\n".encode("cp1252"), "pd.read_csv(path)", "encoding"),
        ("a.csv", "city,n\nZürich,1\n".encode("utf-16"), "pd.read_csv(path)", "encoding"),
        ("a.csv", "city;n\nZürich;1\n", "pd.read_csv(path)['city']", "separator"),
        ("a.csv", "city;n\nZürich;1\nBern;2,5\n", "pd.read_csv(path)", "separator"),
        ("a.json", '{"city": "Zürich"}\n{"city": "Bern"}\n', "pd.read_json(path)", "format"),
    ],
    ids=range(5),
)
def test_a_misread_file_gets_its_line(workspace, upload, sales, name, content, code, cause):
    advice = advise(workspace, code, path=upload(name, content))
    assert cause in advice
    assert follow(advice)["city"][0] == "Zürich"


def test_a_load_line_that_has_just_failed_is_not_advised_again(conversation, upload):
    path = upload("late.csv", "a,b\n1,2\n")
    Path(path).write_text("a,b\n1,2\n1,2,3\n")
    conversation.workspace.update_sandbox(folder=str(Path(path).parent))  # no longer followed
    shown = step(conversation, f"pd.read_csv({path!r})")
    assert "Expected 2 fields in line 3" in shown
    assert "Use its line" not in shown


def test_a_missing_module_is_judged_by_the_sandboxs_packages(workspace):
    assert "pip install no_such_module" in advise(workspace, "import no_such_module")
    workspace.update_sandbox(packages=["pandas==3.0", "Pillow", "scikit-learn"])
    assert "Use: import pandas" in advise(workspace, "import panda")
    assert "Use: import PIL" in advise(workspace, "import pillow")
    assert "Use: import sklearn" in advise(workspace, "import scikit_learn.tree")
    assert "packages: pandas, Pillow, scikit-learn" in advise(workspace, "import no_such_module")


def test_an_undefined_name_gets_its_import_or_its_load_line(workspace, sales):
    assert "import matplotlib.pyplot as plt" in advise(workspace, "plt.plot()")
    assert len(follow(advise(workspace, "df.head()"))) == 2
    assert len(follow(advise(workspace, "sales_df.head()"))) == 2
    assert "total is not defined" in advise(workspace, "total + 1")


def test_limits_and_permissions_are_named(workspace, sandbox):
    workspace.update_sandbox(limits={"memory": "2 GB", "timeout_seconds": 30})
    workspace.update_uploaded_files([{"filename": "big.csv", "size": 3 << 30}])
    memory = advise(workspace, "np.empty(2**59)")
    assert all(fact in memory for fact in ("2 GB", "big.csv has 3.0 GB", "chunksize"))
    slow = [sys.executable, "-c", "import time; time.sleep(60)"]
    code = "run(slow, timeout=0.01)"
    assert "timeout_seconds 30" in advise(workspace, code, run=subprocess.run, slow=slow)
    denied = PermissionError(13, "Permission denied", "/etc/out.csv")
    assert f"folder is {sandbox}" in workspace.generate_error_recovery_context(denied)


@pytest.mark.parametrize(
    "error",
    ["", "{", "KeyError: ", "FileNotFoundError", "\0\ud800", "No such file: '\\x'", "'" * 10**6],
    ids=range(7),
)
def test_any_text_gets_some_advice(workspace, sales, error):
    assert workspace.generate_error_recovery_context(error).encode()


def test_a_failed_result_gets_advice_once_and_recovery_is_counted(conversation, workspace, sales):
    def counts():
        summary = workspace.get_summary()
        return summary["wrong_path_errors"], summary["recovered"]

    conversation.user("Sum the revenue.")
    advice = step(conversation, "pd.read_csv('/nowhere/sales.csv')")
    assert f"The file is at {sales}" in advice
    workspace.generate_error_recovery_context(conversation.messages[-1].content)
    assert "turnfold notice" not in step(conversation, "1 + 1")
    assert counts() == (1, 0)
    step(conversation, re.search(" with: (.*)", advice)[1])
    assert counts() == (1, 1)
    assert "notice" not in conversation.messages[2].content


@pytest.mark.parametrize(
    "result",
    ["Killed\nexit code 137", '{"exit_code": 1}', '{"ok": false, "error": "bad value"}'],
)
def test_a_call_that_fails_without_a_traceback_is_no_recovery(conversation, sales, result):
    step(conversation, "open('/nowhere/sales.csv')")
    conversation.assistant("", [{"name": "shell", "arguments": {"command": f"sort {sales}"}}])
    conversation.tool(result)
    assert conversation.workspace.get_summary()["recovered"] == 0


def test_a_traceback_that_is_not_flagged_as_an_error_gets_advice(conversation, sales):
    conversation.assistant("", [{"name": "python", "arguments": {}}])
    conversation.tool("".join(traceback.format_exception(raised("open('Sales.csv')"))))
    assert "The file is at" in conversation.prompt().to_openai()["messages"][-1]["content"]


@pytest.mark.parametrize(
    "code",
    ["1 / 0", "open('/nowhere/app.conf')", "{}['token']", "import no_such_module", "total + 1"],
)
def test_no_advice_is_added_when_no_fact_bears_on_the_error(conversation, sales, code):
    conversation.user("Go.")
    assert "turnfold notice" not in step(conversation, code)


def test_the_failed_call_tells_which_file_is_meant(conversation, upload):
    first, second = (upload(name, "x,y\né,1\n".encode("cp1252")) for name in ("a.csv", "b.csv"))
    conversation.user("Go.")
    advice = step(conversation, f"pd.read_csv({first!r})")
    assert first in advice
    assert second not in advice


def test_an_added_rule_advises_on_request_and_in_the_prompt():
    conversation = turnfold.open(store=":memory:")
    workspace = conversation.workspace
    workspace.add_recovery_rule(lambda error: "Check the divisor." if "Zero" in error else None)
    conversation.user("Go.")
    assert advise(workspace, "1 / 0") == "Check the divisor."
    assert "Check the divisor." in step(conversation, "1 / 0")
    assert "turnfold notice" not in step(conversation, "[][0]")
