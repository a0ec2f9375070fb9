"""Having the model write Python for one request, until it runs."""

import uuid

from turnfold import Context, Conversation, Message
from turnfold.runtime import wording
from turnfold.runtime.asking import Asker
from turnfold.runtime.errors import CodeError
from turnfold.runtime.toolbox import Toolbox


def jit(
    conversation: Conversation,
    asker: Asker,
    toolbox: Toolbox,
    request: str,
    *,
    parent: str,
    attempts: int,
) -> str:
    name = f"_temp_jit_{uuid.uuid4().hex[:8]}"
    with conversation.contexts.attempt(request, parent=parent, name=name) as branch:
        for attempt in range(attempts):
            branch.user(wording.FIX_THE_CODE if attempt else wording.WRITE_CODE)
            results = _try(branch, asker, toolbox)
            if not results[-1].is_error:
                branch.assistant(result := results[-1].content)
                conversation.workspace.record_analysis(
                    type=wording.brief(request, 80), summary=wording.brief(result)
                )
                return result
        last_line = results[-1].content.strip().rpartition("\n")[2]
        raise CodeError(
            f"No code worked in {attempts} attempts; they are in the context '{name}'. "
            f"The last error: {wording.brief(last_line)}"
        )


def _try(branch: Context, asker: Asker, toolbox: Toolbox) -> list[Message]:
    toolbox.adopt_code(branch, asker.ask(branch, toolbox.schemas), bare=True)
    results = [toolbox.dispatch(branch, call, asker) for call in branch.pending_calls]
    return results or [branch.tool(wording.NO_REPLY, name="run_python", is_error=True)]
