"""The official SDK's client, in each era, uses a server that is written with the SDK, in each era."""

import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx2
import mcp_types as types
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.subscriptions import ToolsListChanged
from mcp.shared.exceptions import MCPError

from tests.support import LEGACY, MODERN
from tests.support.waiting import PATIENCE

UPSTREAM = Path(__file__).parents[1] / "conformance" / "upstream.py"

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module", params=["legacy", "auto"], ids=["to-legacy", "to-modern"])
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def client(yard, protocol):
    return yard.register(command=sys.executable, args=[str(UPSTREAM)], protocol=protocol)


@pytest.fixture
def connect(yard, client, era):
    headers = {"Authorization": f"Bearer {yard.mint(clients=[client])['key']}"}

    @asynccontextmanager
    async def connect(**callbacks):
        with anyio.fail_after(PATIENCE):
            async with httpx2.AsyncClient(headers=headers, timeout=None, trust_env=False) as http:
                transport = streamable_http_client(f"{yard.url}/mcp/{client}", http_client=http)
                async with Client(transport, mode="legacy" if era == LEGACY else "auto", **callbacks) as sdk:
                    yield sdk

    return connect


async def fill_in(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


async def sample(context, params):
    return types.CreateMessageResult(role="assistant", content=types.TextContent(text="Paris"), model="any")


async def list_roots(context):
    return types.ListRootsResult(roots=[types.Root(uri="file:///mine")])


async def test_tools_resources_prompts_and_completion_work(connect, era):
    async with connect() as sdk:
        assert (sdk.protocol_version, sdk.server_info.name) == (era, "conformance-upstream")
        assert "test_mirrored_argument" in [tool.name for tool in (await sdk.list_tools()).tools]
        assert (await sdk.call_tool("test_mirrored_argument", {"region": "Zürich"})).content[0].text == "Zürich"
        assert "Data for ID: 7" in (await sdk.read_resource("test://template/7/data")).contents[0].text
        assert len((await sdk.get_prompt("test_prompt_with_image")).messages) == 2
        prompt = types.PromptReference(name="test_prompt_with_arguments")
        assert (await sdk.complete(prompt, {"name": "arg1", "value": "pari"})).completion.values == ["paris"]
        with pytest.raises(MCPError, match="Unknown tool"):
            await sdk.call_tool("absent")


async def test_progress_and_log_lines_arrive(connect):
    steps, lines = [], []

    async def on_progress(progress, total, message):
        steps.append(progress)

    async def on_line(params):
        lines.append(params.data)

    async with connect(logging_callback=on_line, log_level="info") as sdk:
        await sdk.call_tool("test_tool_with_progress", progress_callback=on_progress)
        await sdk.call_tool("test_tool_with_logging")

    assert (steps, len(lines)) == ([0, 50, 100], 3)


async def test_questions_are_answered(connect, protocol):
    async with connect(elicitation_callback=fill_in, sampling_callback=sample, list_roots_callback=list_roots) as sdk:
        if protocol == "legacy":
            results = [await sdk.call_tool("test_elicitation", {"message": "Who?"})]
            results.append(await sdk.call_tool("test_sampling", {"prompt": "Where?"}))
        else:
            results = [await sdk.call_tool("test_input_required_result_multiple_inputs")]

    said = " ".join(result.content[0].text for result in results)
    assert ("Ada" in said, "Paris" in said, "file:///mine" in said) == (True, True, protocol == "auto")


async def test_a_change_of_policy_is_heard(yard, client, connect, era):
    changed = anyio.Event()

    async def on_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    def toggle():
        for enabled in (False, True):
            yard.sys("set_tool_enabled", client=client, tool="test_audio_content", enabled=enabled)

    async with connect(message_handler=on_message) as sdk:
        if era == MODERN:
            async with sdk.listen(tools_list_changed=True) as events:
                await anyio.to_thread.run_sync(toggle)
                assert await anext(events) == ToolsListChanged()
        else:
            while not changed.is_set():  # the SDK does not tell when its stream has opened
                await anyio.to_thread.run_sync(toggle)
