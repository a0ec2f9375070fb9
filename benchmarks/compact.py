"""What the compact context and focus prompts save on recorded runs.

    python -m benchmarks.compact [--every N] [--budget TOKENS] TRANSCRIPT...

Transcripts hold no plan, so one is made from what the user said: the first message is the goal,
and each message is a subtask that ends when the next one comes. Sizes are o200k tokens, taken
before each model call and summed over all calls. This measures size, not what a model achieves.
"""

import argparse
import statistics
from collections import Counter, deque

import turnfold
from turnfold.replay.transcripts import Transcript, read_transcripts
from turnfold.text import shorten
from turnfold.tokens import o200k

STEPS = 12
COMPACT, FOCUS = f"Compact context, against the last {STEPS} steps", "Focus prompts, against "
ROWS = [
    (COMPACT, "compact", "steps"),
    (FOCUS + "sending everything", "focus", "full"),
    (FOCUS + "ordinary prompts", "focus", "ordinary"),
]


def measure(run: Transcript, budget: str) -> Counter[str]:
    focused, ordinary = (turnfold.open(store=":memory:", budget=budget) for _ in range(2))
    asks = [m.content for m in run.messages if m.role == "user" and m.content.strip()]
    for conversation in (focused, ordinary):
        conversation.plan.load_or_init(asks[0] if asks else "Finish the recorded run")
        conversation.plan.add_task(
            "Do what the user asks", [shorten(a, 500) for a in asks] or "Work"
        )
    sizes: Counter[str] = Counter()
    steps: deque[int] = deque(maxlen=STEPS)
    asked, last_role = 0, ""
    for message in run.messages:
        if message.role == "assistant" and last_role != "assistant":
            sizes.update(state=(state := o200k(focused.plan.get_compact_context())))
            if len(steps) == STEPS:
                sizes.update(compact=state, steps=sum(steps))
            prompt = focused.prompt(run.tools, focus=True)
            sizes.update(focus=prompt.tokens, full=prompt.full_tokens, calls=1)
            sizes.update(ordinary=ordinary.prompt(run.tools).tokens)
            steps.append(0)
        is_ask = message.role == "user" and bool(message.content.strip())
        for conversation in (focused, ordinary):
            if is_ask and asked:
                conversation.plan.mark_subtask_complete(True)
                conversation.plan.advance_to_next_subtask()
            conversation.append(message)
        if steps:
            steps[-1] += o200k(message.text)
        asked, last_role = asked + is_ask, message.role
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("transcripts", nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take every n-th file")
    parser.add_argument("--budget", default="32000")
    options = parser.parse_args()
    paths = sorted(options.transcripts)[:: max(1, options.every)]
    try:
        runs = [measure(run, options.budget) for path in paths for run in read_transcripts(path)]
    except turnfold.TurnfoldError as error:
        parser.exit(1, f"{error}\n")
    total = sum(runs, Counter[str]())
    print(f"{len(runs)} runs, {total['calls']:,} model calls, budget {options.budget}")
    print(f"The compact context has {total['state'] / max(1, total['calls']):.0f} tokens a call.\n")
    print("| | Tokens | Against | Saved | Median run |\n|---|---:|---:|---:|---:|")
    for title, small, large in ROWS:
        if saved := [1 - run[small] / run[large] for run in runs if run[large]]:
            print(
                f"| {title} | {total[small]:,} | {total[large]:,} "
                f"| {1 - total[small] / total[large]:.1%} | {statistics.median(saved):.1%} |"
            )


if __name__ == "__main__":
    main()
