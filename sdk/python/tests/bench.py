"""Times the SDK beside http.client, in turns. Each line has a side, a call and its seconds."""

import http.client
import json
import socket
import sys
import time

from firesteel import Client

path, token, turns, transfers, size = sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])
client, content = Client(f"unix://{path}", token), b"x" * size
connection = http.client.HTTPConnection("localhost")


def bare(method, route, body=None):
    connection.request(method, f"/v1/sandboxes{route}", body, {"Authorization": f"Bearer {token}"})
    response = connection.getresponse()
    assert response.status < 300
    return response.read()


def timed(name, work):
    start = time.perf_counter()
    result = work()
    print(name, time.perf_counter() - start)
    return result


def rest():
    while client.pools()[0]["ready"] < 4:
        time.sleep(0.2)
    time.sleep(0.2)
    connection.close()
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(path)
    bare("GET", ""), client.sandboxes()


def with_sdk(has_files):
    box = timed("sdk lease", lambda: client.create(template="t"))
    timed("sdk exec", lambda: box.exec(["echo", "hi"]))
    if has_files:
        timed("sdk upload", lambda: box.write_file("/file", content))
        assert len(timed("sdk download", lambda: box.read_file("/file"))) == size
    timed("sdk delete", box.delete)


def without(has_files):
    box = "/" + timed("bare lease", lambda: json.loads(bare("POST", "", json.dumps({"template": "t"}).encode())))["id"]
    timed(
        "bare exec", lambda: json.loads(bare("POST", f"{box}/exec", json.dumps({"command": ["echo", "hi"]}).encode()))
    )
    if has_files:
        timed("bare upload", lambda: bare("PUT", f"{box}/files?path=/file", content))
        assert len(timed("bare download", lambda: bare("GET", f"{box}/files?path=/file"))) == size
    timed("bare delete", lambda: bare("DELETE", box))


for turn in range(turns):
    for side in (with_sdk, without)[:: (-1) ** turn]:
        rest()
        side(turn >= turns - transfers)
