"""Everything that the runtime says to the model."""

import json

# These end on the work to do. Ending on the reply makes a small model invent one.
SYSTEM = (
    "You are an agent.{} Do the work by calling tools, and report only what their results show."
)
WAYS_OUT = " If a request is unclear, ask. If it cannot be done, say FAILED and why."
WITH_SANDBOX = " Work out every figure with run_python: load the file, compute, and print."
WITH_BLOCKS = (
    "You are a data analyst. If a message needs no work, reply in words. To work out an answer, "
    "reply with one short Python block that loads the data and prints the result. It will be run "
    "for you."
)
"""For a small model, whose code is far better in a block than in a call's JSON."""
FILE_BLOCKS = (
    "To change or make a Python file, reply with its new text in one block that begins "
    "`# file: NAME`."
)
"""Said only where there are such files, since a small model would begin any block so."""
GAVE_UP = "FAILED"

OWN = "[runtime] "
"""Begins each message that the runtime writes in the user's place."""
SUBTASK = OWN + "Subtask {id}. If it cannot be done, say FAILED and why.\nDo only this now: {work}"
RETRY = OWN + "That attempt failed: {reason}\nTry again: {work}"
LOOK_FIRST = RETRY.format(
    reason="That was a guess.",
    work="First reply with a Python block that loads the data and prints the answer.",
)
CLOSE = OWN + (
    "The plan is over. Its results:\n{results}\n"
    "Do anything that is still missing. Then answer the whole of my request: {work}"
)
REPLAN = OWN + (
    "The task {task} is stuck. Its subtask {subtask} failed: {reason}\n"
    'Plan the rest of this task in another way. Reply in JSON: {{"subtasks": ["..."]}}'
)
ASKED_AGAIN = "Files may have changed since this was last asked. Do not rely on earlier results."
ON_HOLD = (
    "The plan is on hold. If the user wants it to go on, call turnfold_plan with action=show, or "
    "change it as asked. If the user has called it off, use action=drop."
)
PLAN_TOOL = (
    "Only for a long request. add: a task with its subtasks; add all tasks in one reply, and you "
    "will be given the subtasks in turn. Later: replan, move or cancel a task, or drop the plan."
)
AT_ONCE = " The subtasks of one task run at the same time, and share files but not variables."
PASS_CHECKS = "Make the checks pass"
FILES_PRESENT = "Other files in the work folder"
FILES_NAMED = "Files named in the request, as this run found them"

TOO_MANY_STEPS = "It was not finished in {steps} steps."
CUT_OFF = "The reply was cut off at the output limit."
UNREAD_CALL = "The reply was a tool call that could not be read."
NO_REPLY = "The reply was empty."
CODE_FAILED = "The last code that was run failed: {error}"
COMMAND_FAILED = "exit code {code}: {output}"
CHECKS_FAILED = "These checks failed: {names}"

WRITE_CODE = "Do this by running Python with run_python. Print the result."
FIX_THE_CODE = "Fix the code and run it again."
ENOUGH = "\n[If this is enough, answer now in words.]"
NO_OUTPUT = "The code ran and printed nothing."
FILES_SAVED = "[Files saved: {names}]"
NO_SUCH_TOOL = "There is no tool named {name!r}. The tools are: {names}."
NEW_PROCESS = "restarted at {time}; earlier variables and imports are gone"
MORE_FILES = "… and {count} more"
NOT_TEXT = "{path!r} is not UTF-8 text. Open it with run_python."
IS_IMAGE = "[The image {path}]"
UNSEEN_IMAGE = "[An image, which this model cannot see.]"
NOT_RUN = "The user interrupted before this call was run."
MORE_TEXT = "\n[… To read on, use offset={offset}.]"

TIMED_OUT = "TimeoutError: the code ran past the limit of {seconds:g} seconds and was stopped."
OUT_OF_MEMORY = "MemoryError: the code used more than the limit of {mb} MB and was stopped."
TOO_MANY_PROCESSES = "The code started more than {most} processes and was stopped."
KERNEL_DIED = "The Python process died."
RESTARTED = "Python starts afresh: variables and imports are gone, and files remain."
OUTPUT_CUT = "\n[… {count:,} characters of output left out …]\n"
IMAGE_LEFT_OUT = "[One more image, not shown.]"
GIT_REFUSED = "{path!r} belongs to git, and may not be changed."
GIT_DISABLED = (
    "PermissionError: git repositories and settings may not be made in the work folder, so these "
    "were renamed: {names}. Make them in /tmp."
)
DECLINED = "The user declined to run this code."


def brief(text: str, limit: int = 300) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def last_line(error: str) -> str:
    return brief(error.strip().rpartition("\n")[2])


def quoted(text: str) -> str:
    """What a model or a tool wrote, as a string that it cannot close."""
    return json.dumps(text, ensure_ascii=False)
