"""Small scripted runs, and files that hold them."""

import json


def step(number, arguments, result, name="shell"):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"c{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{number}", "content": result},
    ]


def listing(number, lines=20):
    return "\n".join(f"value_{number}_{n} = compute(widget, {number * n})" for n in range(lines))


def chat_run(steps=3):
    """A system prompt, a task, `steps` reads of about 250 tokens, and an answer."""
    reads = (step(n, {"path": f"src/part_{n}.py"}, listing(n), "read") for n in range(steps))
    return [
        {"role": "system", "content": "Be careful."},
        {"role": "user", "content": "Mend the café's till."},
        *(message for read in reads for message in read),
        {"role": "assistant", "content": "Mended."},
    ]


def as_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def saved(folder, value, name="run.json"):
    """A new file with these bytes, this text, or this value as JSON."""
    text = value if isinstance(value, str | bytes) else json.dumps(value, indent=2)
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
