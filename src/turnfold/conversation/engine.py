"""What works behind one context."""

from turnfold.conversation.core import Core
from turnfold.conversation.dispatch import Dispatcher
from turnfold.conversation.matcher import Syncer
from turnfold.conversation.prompter import Prompter
from turnfold.conversation.recorder import Recorder
from turnfold.state.history import History
from turnfold.state.sent import Sent
from turnfold.state.settings import Settings


class Engine:
    """Not public. Its views are current only inside a block of the log."""

    def __init__(self, core: Core, context: str) -> None:
        self.core = core = core.seen_from(context)
        self.log = core.log
        self.context = context
        self.recorder = Recorder(core, context)
        self.prompter = Prompter(core, context)
        self.syncer = Syncer(core, context, self.recorder)
        self.dispatcher = Dispatcher(core, context, self.recorder)

    @property
    def history(self) -> History:
        return self.log.view(History, self.context)

    @property
    def sent(self) -> Sent:
        return self.log.view(Sent, self.context)

    @property
    def settings(self) -> Settings:
        return self.core.settings
