"""Schemathesis against the OpenAPI document of a real server.

A longer run, on both engines:

    TURNFOLD_FUZZ=300 pytest tests/server/api/test_openapi.py --timeout 0
"""

import json
import os
from contextlib import suppress

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

import turnfold
from turnfold.projects import BudgetExceededError, DuplicateItemError, add_items
from turnfold.server.api.endpoints import Body, Reply

EXAMPLES = int(os.environ.get("TURNFOLD_FUZZ", "4"))
ENGINES = ["sqlite", "postgres"] if "TURNFOLD_FUZZ" in os.environ else ["sqlite"]
CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


@pytest.fixture
def url(serve, store):
    return serve(store)


def furnish(store):
    """Things for requests to find, since made-up names would stop at 404."""
    turnfold.open("c", store=store).delete()
    conversation = turnfold.open("c", store=store, project="p")
    conversation.user("Fix it")
    conversation.plan.load_or_init("Goal")
    conversation.plan.add_task("Task", ["First", "Second"])
    conversation.values.set("k", 1)
    conversation.prompt()
    conversation.assistant(tool_calls=[{"id": "call", "name": "ls", "arguments": {}}])
    with suppress(DuplicateItemError, BudgetExceededError):
        add_items("p", [{"id": "i", "name": "i", "content": "text", "pinned": True}], store=store)
    names = {"name": "c", "projectId": "p", "contextItemId": "i", "key": "k", "callId": "call"}
    return names | {"number": 1, "ref": conversation.pin("Rule")}


def fuzz(operation, known):
    modes = st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode])

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])
    @given(modes, st.integers(0, 4))
    def run(case, chance):
        if chance < 4:
            case.path_parameters = {k: known.get(k, v) for k, v in case.path_parameters.items()}
            case.query.pop("context", None)
        case.call_and_validate(checks=CHECKS)

    run()


@pytest.mark.parametrize("store", ENGINES, indirect=True)
def test_no_request_gives_a_500_and_every_reply_is_as_documented(url, store):
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    operations = [found.ok() for found in schema.get_all_operations()]
    assert len(operations) > 50
    for operation in operations:
        fuzz(operation, furnish(store))


def filled(schema, schemas, odd):
    """A value of the schema's shape, with `odd` wherever its type allows."""
    if "$ref" in schema:
        return filled(schemas[schema["$ref"].rpartition("/")[2]], schemas, odd)
    if "anyOf" in schema:
        return filled(next(s for s in schema["anyOf"] if s.get("type") != "null"), schemas, odd)
    if "enum" in schema:
        return schema["enum"][0]
    match schema.get("type"):
        case "object" if "properties" in schema:
            return {key: filled(each, schemas, odd) for key, each in schema["properties"].items()}
        case "object":
            return {"role": "user", "content": "text", "name": "n", "summary": odd, "x": odd}
        case "array":
            return [filled(schema.get("items", {}), schemas, odd)]
        case "string":
            return odd if isinstance(odd, str) else "k"
        case "integer" | "number":
            return odd if isinstance(odd, int) else 5
        case "boolean":
            return True
    return odd


def test_what_a_fuzzer_does_not_write_gives_no_500_then_or_when_it_is_read_back(http, store):
    document = http.get("/openapi.json").json()
    routes = [(m, path, o) for path, each in document["paths"].items() for m, o in each.items()]
    writes_then_reads = sorted((r for r in routes if r[0] != "delete"), key=lambda r: r[0] == "get")
    for odd in ("a\ud800", "a\0", 10**400, json.loads("[" * 600 + "]" * 600), [1e308]):
        names = furnish(store) | {"context": "main", "kind": "analyses"}
        for method, path, operation in writes_then_reads:
            content = operation.get("requestBody", {}).get("content", {})
            schema = content.get("application/json", {}).get("schema", {})
            body = json.dumps(filled(schema, document["components"]["schemas"], odd))
            data = body.replace("1e+308", "1e999") if content else None
            reply = http.request(method, path.format(**names), content=data)
            assert reply.status_code < 500, (method, path, ascii(odd)[:20])


def test_no_two_types_share_a_name_in_the_document():
    def descendants(kind):
        return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]

    names = [kind.__name__ for kind in descendants(Body) + descendants(Reply)]
    assert len(set(names)) == len(names) > 50


def test_a_generated_client_can_fill_free_objects_and_leave_out_what_has_a_default(http):
    def schemas(node):
        yield node
        inner = [*node.get("properties", {}).values(), *node.get("anyOf", [])]
        inner += [node[key] for key in ("items", "additionalProperties") if key in node]
        for each in inner:
            yield from schemas(each) if isinstance(each, dict) else ()

    named = http.get("/openapi.json").json()["components"]["schemas"]
    for schema in (each for top in named.values() for each in schemas(top)):
        assert "default" not in schema
        assert schema.get("type") != "object" or {"properties", "additionalProperties"} & {*schema}
