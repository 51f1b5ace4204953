"""What becomes of a call when its access changes, or its workers stop, before it has ended."""

import pytest

from tests.support import LEGACY, MODERN, error_code, in_background, text_of, unique, until
from tests.support.curating import bundle, delivered, guest, recipe

QUESTION = {"name": "ask", "arguments": {"message": "Anyone?"}}
ABLE = {"elicitation": {"form": {}}}


@pytest.fixture
def client(yard):
    client = yard.register(max_concurrency=1)
    for account in ("default", "other"):
        yard.sys("set_account", client=client, account=account)
    return client


@pytest.fixture
def name(yard, client):
    return bundle(yard, (client, "wait", "wait"), (client, "echo", "echo"), (client, "ask", "ask"))


@pytest.fixture
def change(yard, client, name):
    def change(kind, caller):
        command, arguments = {
            "another account": ("update_key", {"id": caller.key_id, "accounts": {client: "other"}}),
            "no account": ("delete_account", {"client": client, "account": "default"}),
            "client off": ("set_client_enabled", {"name": client, "enabled": False}),
            "out of the bundle": ("set_bundle", {"name": name, "tools": []}),
            "new credential": ("set_account", {"client": client, "account": "default", "credential": "new"}),
        }[kind]
        yard.sys(command, **arguments)

    return change


@pytest.mark.parametrize("kind", ["another account", "no account", "client off"])
def test_a_running_call_ends_when_its_key_can_no_longer_use_the_account(yard, name, gate, change, kind):
    held = gate.hold(caller := guest(yard, name))

    change(kind, caller)

    assert error_code(held.result()) == "outcome_unknown"


@pytest.mark.parametrize("kind", ["out of the bundle", "new credential"])
def test_a_running_call_outlasts_a_change_that_leaves_its_key_the_account(yard, name, gate, change, kind):
    held = gate.hold(caller := guest(yard, name))

    change(kind, caller)

    gate.open()
    assert text_of(held.result()) == "through"


def test_a_queued_call_is_refused_without_waiting_for_its_turn(yard, client, name, gate, change):
    held, caller = gate.hold(yard.caller(client)), guest(yard, name, {"calls_per_minute": 1})
    calls = [in_background(caller.rpc, "tools/call", {"name": "echo"}) for _ in range(2)]
    [limited] = until(lambda: [call for call in calls if call.done()])  # so the other has reached the queue
    [queued] = set(calls) - {limited}

    change("out of the bundle", caller)

    assert queued.result()["error"]["code"] == -32602
    gate.open()
    held.result()
    assert delivered(yard, client) == ["wait"]


def test_a_call_that_waits_for_a_first_start_is_denied_when_its_key_is_revoked(yard, tmp_path):
    script = "test -e tried || { touch tried; exit 1; }; touch stuck; exec sleep 300"
    yard.sys(
        "register_client",
        name=(client := unique()),
        command="sh",
        args=["-c", script],
        cwd=str(tmp_path),
        protocol="legacy",
    )
    minted = yard.mint(clients=[client])
    call = in_background(yard.connect(f"/mcp/{client}", minted["key"]).call, "echo")
    until((tmp_path / "stuck").exists)

    yard.sys("revoke_key", id=minted["id"])

    assert error_code(call.result()) == "forbidden"
    assert [item["outcome"] for item in yard.sys("calls_tail", key=minted["id"])["items"]] == ["denied"]
    yard.sys("delete_client", name=client)


def test_a_parked_call_that_can_no_longer_be_resumed_gives_up_its_turn(yard, client, name, change):
    caller = guest(yard, name, capabilities=ABLE)
    assert caller.rpc("tools/call", QUESTION)["result"]["resultType"] == "input_required"

    change("out of the bundle", caller)

    assert yard.caller(client).data("echo") == {}


def test_a_composite_that_loses_its_key_is_not_recorded_as_cancelled(deployment, gate):
    deployment.nats()
    invoker = deployment.invoker()
    deployment.gateway()
    deployment.wait_for_invokers()
    macro = recipe(("held", deployment.register(), "wait", {"gate": str(gate.path)}))
    deployment.sys("set_composite", **macro)
    caller = guest(deployment, bundle(deployment, composites=[macro["name"]]))
    call = in_background(caller.call, macro["name"])
    until(lambda: gate.arrivals)

    invoker.freeze()  # or it would end the step before the gateway ends the whole
    deployment.sys("revoke_key", id=caller.key_id)

    assert error_code(call.result()) == "outcome_unknown"
    [whole] = until(lambda: [item for item in ended(deployment, caller) if item["parent"] is None])
    assert whole["outcome"] == "unknown"


def ended(yard, caller):
    return [item for item in yard.sys("calls_tail", key=caller.key_id)["items"] if item["duration_ms"] is not None]


def test_up_does_not_wait_for_answers_that_no_gateway_is_left_to_take(deployment):
    up = deployment.up("--grace-seconds", 3600)
    modern, legacy = (deployment.caller(deployment.register(), era=era, capabilities=ABLE) for era in (MODERN, LEGACY))
    assert modern.rpc("tools/call", QUESTION)["result"]["resultType"] == "input_required"

    with legacy.send("tools/call", QUESTION) as stream:
        stream.wait_for("elicitation/create")

        assert up.stop() == 0
