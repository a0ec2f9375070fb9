"""What a call asks for, judged from its name and arguments."""

import functools
import json
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from turnfold.messages import OWN_TOOLS, Json, ToolCall, arguments_of, leaves

_LONGEST_SCRIPT = 60_000
_LONGEST_PATH = 400
_MOST_VALUES = 2_000


def _any_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_COMMENTARY = _any_of("thought thoughts reasoning rationale explanation")
_COMMAND_KEYS = ("command", "cmd", "commands", "code", "script", "argv", "CommandLine")
_VERB_KEYS = _any_of("command action operation op mode type")
_LOOKING = _any_of(
    "get read list ls search find grep rg glob view show look lookup fetch describe inspect cat "
    "head tail stat status think pwd wc nl diff tree which cd echo"
)
_WRITING = _any_of(
    "write edit multiedit create update delete remove replace insert add apply save move fix patch "
    "append rename copy modify overwrite"
)
_RUNNING = _any_of("set run exec")
_SENDING = _any_of("send mail email post upload attach")
_FILES = _any_of("file files fs")
_SCREENS = _any_of("browser playwright puppeteer computer screenshot")
_LISTS, _TASKS = _any_of("todo todos checklist"), _any_of("task tasks plan")
_ASKING = _any_of("ask question input clarify")
_THE_USER = _any_of("user human operator followup clarification")
_CONSENT = _any_of("confirmation approval")
_LIST_KEYS = _any_of("subject title status todos tasks task_list plan steps")
_CHECKING = _any_of(
    "test tests pytest unittest runtests tox nox jest vitest mocha rspec phpunit ctest lint eslint "
    "ruff flake8 pylint mypy pyright tsc typecheck check vet clippy build compile make mvn gradle "
    "gradlew verify repro reproduce diagnostics"
)
_NEVER_CHECKS = _LOOKING | _any_of(
    "git gh sed awk rm mv cp mkdir touch chmod tee printf pip export"
)

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PATH_KEY = re.compile(r"(?i)(?:path|file|file_?name|notebook|uri)s?$|^(?:source|dest\w*)$")
_NEW_KEY = re.compile(r"(?i)new|replace|(?:file_?)?(?:text|contents?)$|diff|patch|code_edit")
_PATCHED = re.compile(
    r"^(?:\*\*\* (?:(?:Add|Update|Delete) File|Move to): |\+\+\+ (?:b/)?)([^\t\n]+)", re.MULTILINE
)
_HEREDOC = re.compile(
    r"""<<-? *['"\\]?(\w++)['"]?([^\n]{0,999}+)\n.*?(?:^[ \t]*+\1 *$|\Z)""", re.M | re.S
)
_SHELL_WORD = re.compile(
    r"""&&|\|\||\d?>&\d|[\d&]?>>?|[|;\n]|(?:"(?:\\.|[^"\\])*+"|'[^']*+'|\\.|[^\s"'|;>&])++""", re.S
)
_JOINS = _any_of("&& || | ;") | {"\n"}
_OUTPUT_OPTIONS = {"curl": "-o", "wget": "-O", "Set-Content": "-Path", "Out-File": "-FilePath"}
_HIDES_COMMANDS = re.compile(r"\$\(|`| -(?:delete|exec)")
_CODE_WRITES = re.compile(
    r"""open\((["'][^"'\n]+["']|\w+), *(?:mode=)?["'][wax]"""
    r"""|(?:Path\()?\b(\w+|["'][^"'\n]+["'])\)?\.write_(?:text|bytes)\("""
    r"""|(?:\.to_(?:csv|excel|parquet|json)|savefig|writeFileSync)\((["'][^"'\n]+["'])"""
)
_FILE_NAME = re.compile(r"(?!-|/dev/)[^\s$*?(){}<>=,:'\"`\\]*[^\W\d][^\s$*?(){}<>=,:'\"`\\]*")


@dataclass(frozen=True, slots=True)
class Effect:
    arguments: str
    """Spelled one way, and without commentary, so that it is the same for identical calls."""
    command: str = ""
    """The shell command or code that it runs, which may change things even if it fails."""
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    """The files that it is seen to create, change or remove."""
    looks: bool = False
    """Whether it plainly changes nothing. When in doubt, it may."""
    check: str = ""
    """If it runs tests, a linter or a build: which."""
    asks_user: bool = False
    """Whether it puts a question to the user, so that its result is the user's answer."""
    loads_skill: bool = False
    keeps_list: bool = False
    """Whether it belongs to a to-do tool."""
    shows_file: str = ""
    """The one file that it returns whole, if that is all it does."""
    shows_screen: bool = False
    """Whether it returns the one page or screen that the agent is driving, as it now is."""


NO_EFFECT = Effect("")


@functools.lru_cache(maxsize=256)
def effect_of(name: str, text: str) -> Effect:
    """`text` is the call's arguments, as the model wrote them."""
    given = arguments_of(ToolCall("", name, text))
    arguments: Json = {"input": text} if given is None else given
    if given is not None:
        plain = _without_commentary(given)
        text = json.dumps(plain, sort_keys=True, ensure_ascii=False) if plain else ""
    values = [(k, v) for k, v in leaves(arguments) if isinstance(v, str)][:_MOST_VALUES]
    words = _words_of(name)
    chosen = (_words_of(v) for k, v in values if k in _VERB_KEYS and v.isidentifier())
    # A subcommand says more than its tool's name: str_replace_editor can also "view".
    verbs = next((each for each in chosen if each & (_LOOKING | _WRITING)), words)
    more_keys = ("target", "from", "to") if words & _FILES else ()
    paths = [v for k, v in values if (_PATH_KEY.search(k) or k in more_keys) and _is_path(v)]
    command = _command_of(arguments)
    if command.isidentifier() and (paths or words & _TASKS):  # a subcommand, such as "view"
        command = ""
    is_code = "(" in command and command == arguments.get("code")  # where ">" only compares
    programs = [] if is_code else list(_programs(command[:_LONGEST_SCRIPT]))

    is_looking = not verbs.isdisjoint(_LOOKING) and verbs.isdisjoint(_WRITING | _RUNNING)
    may_write = not is_looking and verbs.isdisjoint(_SENDING)
    carries_text = may_write and any(_NEW_KEY.match(key) for key, _ in values)
    edits = not command and (carries_text or not verbs.isdisjoint(_WRITING))
    writes = [*paths] if edits else []
    if not is_looking:
        patches = (v for _, v in values if "\n@@" in v or "*** Begin Patch" in v)
        writes += (path.strip() for patch in patches for path in _PATCHED.findall(patch))
        writes += _written_by(programs, command)
    is_trial = arguments.get("dry_run") is True or arguments.get("dryRun") is True
    writes = [path for path in dict.fromkeys(writes) if path != "/dev/null" and not is_trial]
    if programs and not is_looking:
        only_looks = all(map(_only_looks, programs)) and not _HIDES_COMMANDS.search(command)
        is_looking = only_looks and not writes
    checks = [" ".join(program) for program in programs if _is_check(program)]
    moves = (program[1:2] for program in programs if program[0] == "cd")
    folder = str(arguments.get("workdir") or arguments.get("cwd") or "".join(next(moves, ())))
    if checks and folder:
        checks[-1] += f" (in {posixpath.basename(folder.rstrip('/')) or folder})"
    if not command and not writes and words & _CHECKING and words <= _CHECKING | _RUNNING:
        checks = [f"{name}({text})"]
    shown = paths if len(arguments) == 1 and verbs & {"read", "view", "cat"} else []
    if len(programs) == 1 and programs[0][0] == "cat" and not folder:
        shown = programs[0][1:]
    return Effect(
        text.strip(),
        command,
        reads=() if edits else tuple(paths),
        writes=tuple(writes),
        looks=is_looking or name in OWN_TOOLS,
        check=" && ".join(checks),
        asks_user=_asks_user(words),
        loads_skill="skill" in words or (is_looking and "SKILL.md" in text),
        keeps_list=not writes
        and bool(words & _LISTS or (words & _TASKS and _LIST_KEYS & {*arguments})),
        shows_file=posixpath.normpath(shown[0]) if len(shown) == 1 and is_looking else "",
        shows_screen=not words.isdisjoint(_SCREENS),
    )


def _asks_user(words: frozenset[str]) -> bool:
    if words & _CONSENT:  # but get_confirmation_number asks nobody
        return words - _CONSENT - _THE_USER - {"for"} in ({"ask"}, {"request"})
    return bool(words & _ASKING) and (words <= _ASKING or not words.isdisjoint(_THE_USER))


def _without_commentary(arguments: Json) -> Json:
    remarks = _COMMENTARY | {"description"} if "command" in arguments else _COMMENTARY
    return {key: value for key, value in arguments.items() if key not in remarks} or arguments


@functools.lru_cache(maxsize=1_024)
def _words_of(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORDS.findall(name[:200]))


def _is_path(value: str) -> bool:
    return 0 < len(value) <= _LONGEST_PATH and "\n" not in value and not value.startswith("http")


def _command_of(arguments: Json) -> str:
    for key in _COMMAND_KEYS:
        command = arguments.get(key)
        if isinstance(command, list) and command and all(isinstance(w, str) for w in command):
            in_shell = len(command) == 3 and command[1] in ("-c", "-lc")
            return command[2] if in_shell else ("\n" if key == "commands" else " ").join(command)
        if isinstance(command, str):
            return command
    return ""


def _programs(command: str) -> Iterator[list[str]]:
    """The words of each simple command in a shell script, without the text of here-documents."""
    words: list[str] = []
    script = _HEREDOC.sub(r"\2", command) if "<<" in command else command
    for word in (*_SHELL_WORD.findall(script.replace("\\\n", " ")), ";"):
        if word in _JOINS:
            if len(words) == 3 and words[1] in ("-c", "-lc") and words[0] in ("sh", "bash", "zsh"):
                yield from _programs(words[2][1:-1])
            elif words:
                yield words
            words = []
        # A leading A=b only sets a variable.
        elif ">&" not in word and (words or not ("=" in word or word == "sudo")):
            words.append(word)


def _written_by(programs: list[list[str]], command: str) -> Iterator[str]:
    folder = ""
    for program, *rest in programs:
        targets = [b for a, b in pairwise([program, *rest]) if a in (">", ">>", "&>")]
        end = next((place for place, word in enumerate(rest) if word[-1] == ">"), len(rest))
        operands = [word for word in rest[:end] if word[0] != "-" and word not in ("''", '""')]
        if program == "git" and operands[:1] in (["mv"], ["rm"], ["restore"]):
            program, operands = "rm", operands[1:]
        if program == "cd":
            folder = posixpath.join(folder, operands[0].strip("'\"")) if operands else ""
        elif program in ("sed", "perl") and any(re.match(r"-\w?i|--in-place", w) for w in rest):
            targets += operands[max(1, rest.count("-e")) :]
        elif program in _OUTPUT_OPTIONS:
            targets += [b for a, b in pairwise(rest) if a == _OUTPUT_OPTIONS[program]]
        elif program in ("tee", "touch", "rm", "mv", "cp"):
            targets += operands[-1:] if program == "cp" else operands
        for target in targets:
            if _FILE_NAME.fullmatch(path := target.strip("'\"")):
                yield posixpath.normpath(posixpath.join(folder, path))
    runs_code = "(" in command and not (programs and all(map(_only_looks, programs)))
    for found in _CODE_WRITES.finditer(command, 0, _LONGEST_SCRIPT) if runs_code else ():
        target = next(filter(None, found.groups()))
        if target.isidentifier():  # a variable, which the script may have set to a plain path
            bound = re.search(rf"""\b{target} = (?:Path\()?(["'][^"'\n]+["'])""", command)
            target = bound[1] if bound else ""
        if _FILE_NAME.fullmatch(path := target.strip("'\"")):
            yield path


def _only_looks(program: list[str]) -> bool:
    if program[0] == "git":
        return program[1:2] in (["status"], ["diff"], ["log"], ["show"], ["grep"], ["blame"])
    return program[0] in _LOOKING or program[:2] == ["sed", "-n"]


def _is_check(program: list[str]) -> bool:
    if program[0] in _NEVER_CHECKS or program[0][0] == "#" or "(" in program[0]:
        return False
    if program[1:2] in (["install"], ["add"], ["i"]):
        return False
    named = (posixpath.basename(word) for word in program[:4] if word[0] not in "'\"")
    return any(not _words_of(word).isdisjoint(_CHECKING) for word in named)
