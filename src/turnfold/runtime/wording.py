"""Everything that the runtime says to the model."""

import json

SYSTEM = "You are an agent. Do the work by calling tools, and report only what their results show."

PLAN = (
    "Plan the work for my last request. Use as few subtasks as will do; a simple request needs "
    "one. Reply in JSON: {shape}"
)
REPLAN = (
    "The task {task} is stuck. Its subtask {subtask} failed: {reason}\n"
    "Plan the rest of this task in another way. Reply in JSON: {shape}"
)
CREATES = '\nLeave "creates" empty unless I asked for a file or a plot; then it names the files.'
DEPENDS_ON = (
    '\n"depends_on" numbers the earlier subtasks that it needs, counting from 1 through the whole '
    "plan. Others run at the same time. Subtasks share files, but not Python variables."
)
WHOLE_GOAL = "Do what the user asked"

# These end on the work to do. Ending on the reply makes a small model invent one.
SUBTASK = "{ending}\nCall the tools that you need for subtask {id} now: {subtask}"
RETRY = (
    "Attempt {attempt} at subtask {id} failed: {reason}\n{ending}\n"
    "Call the tools that you need. Try again: {subtask}"
)
ENDING = "If a subtask cannot be done, say FAILED and why."
GAVE_UP = "FAILED"

TOO_MANY_STEPS = "It was not finished in {steps} steps."
CUT_OFF = "The reply was cut off at the output limit."
NO_REPLY = "The reply was empty."
CODE_FAILED = "The last code that was run failed: {error}"
CHECKS_FAILED = "These checks failed: {names}"

WRITE_CODE = "Do this by running Python with run_python. Print the result."
FIX_THE_CODE = "Fix the code and run it again."
NO_OUTPUT = "The code ran and printed nothing."
FILES_SAVED = "[Files saved: {names}]"
NO_SUCH_TOOL = "There is no tool named {name!r}. The tools are: {names}."
NEW_PROCESS = "restarted at {time}; earlier variables and imports are gone"
MORE_FILES = "… and {count} more"
MORE_TEXT = "\n[… To read on, use offset={offset}.]"

TIMED_OUT = "TimeoutError: the code ran past the limit of {seconds:g} seconds and was stopped."
OUT_OF_MEMORY = "MemoryError: the code used more than the limit of {mb} MB and was stopped."
TOO_MANY_PROCESSES = "The code started more than {most} processes and was stopped."
KERNEL_DIED = "The Python process died."
RESTARTED = "Python starts afresh: variables and imports are gone, and files remain."
OUTPUT_CUT = "\n[… {count:,} characters of output left out …]\n"
DECLINED = "The user declined to run this code."


def brief(text: str, limit: int = 300) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def quoted(text: str) -> str:
    """What a model or a tool wrote, as a string that it cannot close."""
    return json.dumps(text, ensure_ascii=False)
