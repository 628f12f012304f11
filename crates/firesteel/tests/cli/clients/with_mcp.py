"""Drives each tool. Its arguments are a VM that is not the agent's, and then a command, or a URL and a token."""

import asyncio
import os
import sys
import urllib.request

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

stranger, target, *rest = sys.argv[1:]
is_http = target.startswith("http:")


async def drive(client):
    unused = {it.name for it in (await client.list_tools()).tools if len(it.description) > 30}
    assert len(unused) == 12

    async def call(tool, is_error=False, **arguments):
        unused.discard(tool)
        result = await client.call_tool(tool, arguments)
        assert result.is_error == is_error, result
        return getattr(result.content[0], "text", result.content[0])

    said = await call("run", command="echo out; echo err >&2; exit 3", image="busybox")
    assert said == "exit code 3\n--- stdout\nout\n\n--- stderr\nerr\n", said
    assert await call("list") == "there are none"
    box = await call("create", image="busybox")

    async def sh(command, sandbox=box, **more):
        return await call("exec", sandbox=sandbox, command=command, **more)

    said = await sh("seq 20000")
    assert len(said) < 17000 and "\n[92510 bytes were cut here]\n" in said and said.endswith("\n20000\n")
    assert await sh("sleep 1000", timeout_seconds=1) == "killed at its timeout of 1 seconds"
    if not is_http:
        assert await sh("sleep 1000", timeout_seconds=1000) == "killed at its timeout of 20 seconds"

    text = "a" + "é" * 9000
    assert (
        await call("write_file", sandbox=box, path="www/index.html", content=text)
        == "wrote 18001 bytes to /www/index.html"
    )
    start, note = (await call("read_file", sandbox=box, path="/www/index.html")).split("\n")
    assert note == "[cut here; the rest is at offset 16383]"
    assert start + await call("read_file", sandbox=box, path="/www/index.html", offset=16383) == text
    await sh(r"printf '\211PNG' >/www/dot; mkdir /many; cd /many; touch $(seq 100 350); httpd -h /www")
    assert (await call("read_file", sandbox=box, path="/www/dot")).mime_type == "image/png"
    assert await call("list_files", sandbox=box, path="/www") == "dot\t4\nindex.html\t18001\n"
    assert "299\t0\n[cut here" in await call("list_files", sandbox=box, path="/many")
    assert "No such file" in await call("read_file", True, sandbox=box, path=__file__)
    url = await call("preview", sandbox=box, port=80)
    assert await asyncio.to_thread(lambda: urllib.request.urlopen(url).read().decode()) == text

    snapshot = await call("snapshot", sandbox=box)
    await sh("rm /www/dot")
    (copy,) = (await call("fork", sandbox=box)).split()
    await call("rollback", sandbox=box, snapshot=snapshot)
    assert ["dot" in await sh("ls /www", it) for it in (box, copy)] == [True, False]
    assert "at most 8 sandboxes" in await call("fork", True, sandbox=box, count=7)
    listing = await call("list")
    assert all(it in listing for it in (box, copy, snapshot)) and len(listing.splitlines()) == 3, listing
    assert "no sandbox" in await call("exec", True, sandbox=stranger, command="true")
    assert "no sandbox" in await call("delete", True, id=stranger)
    await call("delete", id=copy)
    assert copy not in await call("list")
    assert not unused


async def main():
    if is_http:
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {rest[0]}"}, timeout=300)
        server = streamable_http_client(target, http_client=http)
    else:
        server = StdioServerParameters(command=target, args=rest, env=dict(os.environ))
    async with Client(server) as client:
        await drive(client)
    print("done")


asyncio.run(main())
