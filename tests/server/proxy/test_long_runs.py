"""The real clients run a long tool loop through the proxy. The model is scripted."""

import re
from itertools import pairwise

import turnfold
from tests.support.agents import every_format, streamed_and_not
from tests.support.standin import Call, Reply
from tests.support.validators import extends

STEPS, BUDGET = 100, 2_500
FACT = "the vault code is heron-4471"


def output(arguments):
    number = int(arguments["path"])
    lines = [f"entry {number}.{line}: batch {number * 37 + line} is in order" for line in range(8)]
    return "\n".join([*lines[:4], FACT, *lines[4:]] if number == 3 else lines)


class Model:
    """Reads a hundred files, then has to find what was in the third."""

    step = 0

    def __call__(self, request):
        self.step += 1
        thinking = f"This is step {self.step}."
        if self.step <= STEPS:
            return Reply(calls=[Call("read", {"path": str(self.step)})], thinking=thinking)
        if self.step == STEPS + 1:
            self.had_the_fact = FACT in request.text
            return Reply(calls=[Call("turnfold_search", {"query": "vault"})], thinking=thinking)
        if self.step == STEPS + 2:
            ref = re.search(r"(\w+) \(tool", request.results[-1])[1]
            return Reply(calls=[Call("turnfold_recall", {"ref": ref})], thinking=thinking)
        return Reply(re.search(r"heron-\d+", request.results[-1])[0], thinking=thinking)


@every_format
@streamed_and_not
def test_a_hundred_steps_fit_keep_their_prefix_and_recall_a_folded_fact(proxied, format, stream):
    model = Model()
    proxy = proxied(model, budget=BUDGET, upstream_window=BUDGET)
    agent = proxy.agent(format, stream=stream)

    assert agent.work("Audit the files.", output).text == "heron-4471"

    requests = proxy.provider.requests
    assert not proxy.provider.refusals
    assert not model.had_the_fact
    assert len(requests) == STEPS + 3
    assert all("Audit the files." in request.text for request in requests)
    assert "turnfold" not in str(agent.turns)
    (name,) = turnfold.conversations(proxy.store)
    conversation = turnfold.open(name, store=proxy.store)
    folds = [conversation.prompt_at(n).fold_reason for n in range(2, STEPS + 4)]
    grew = [extends(later.body, earlier.body) for earlier, later in pairwise(requests)]
    assert grew == [reason is None for reason in folds]
    assert set(folds) == {None, "the prompt would not fit"}
    assert grew.count(False) <= 20
    assert sum(len(message.tool_results) for message in conversation.messages) == STEPS + 2
    assert int(agent.headers["x-turnfold-tokens-received"]) > 4 * BUDGET
    assert int(agent.headers["x-turnfold-tokens-sent"]) <= BUDGET
