"""The official SDK's client calls real, published servers through the gateway."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support import ADMIN_TOKEN, LEGACY, unique


def register(yard, program, *args):
    name = unique(program)
    report = yard.sys("register_client", name=name, command=str(Path(sys.executable).with_name(program)), args=args)
    assert report["ready"], report
    return f"{yard.url}/mcp/{name}", yard.mint(clients=[name])["key"]


def call_with_sdk(url, key, era, tool, arguments):
    async def call():
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {key}"}, timeout=60, trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http), mode="legacy" if era == LEGACY else "auto") as client,
        ):
            assert client.protocol_version == era
            assert tool in [listed.name for listed in (await client.list_tools()).tools]
            return await client.call_tool(tool, arguments)

    result = asyncio.run(call())
    assert not result.is_error, result
    return result.content[0].text


@pytest.fixture(scope="module")
def time_server(yard):
    return register(yard, "mcp-server-time")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--allow-empty", "-m", "Lay the keel"], check=True)
    return str(folder)


@pytest.fixture(scope="module")
def git_server(yard, repository):
    return register(yard, "mcp-server-git", "--repository", repository)


def test_the_sdk_converts_a_time_with_mcp_server_time(time_server, era):
    arguments = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}

    answer = json.loads(call_with_sdk(*time_server, era, "convert_time", arguments))

    assert "T21:00:00" in answer["target"]["datetime"]


def test_the_sdk_reads_a_history_with_mcp_server_git(git_server, repository, era):
    assert "Lay the keel" in call_with_sdk(*git_server, era, "git_log", {"repo_path": repository})


def test_the_sdk_administers_the_gateway(yard, era):
    client = yard.register()

    assert client in call_with_sdk(f"{yard.url}/mcp", ADMIN_TOKEN, era, "sys_get_client", {"name": client})
