"""Times calls through a gateway and straight to the cluster's one open node, in turns, on kept connections.

Usage: time-gateway.py GATEWAY:PORT NODE:PORT IMAGE, with FIRESTEEL_TOKEN, and the cluster's CA in SSL_CERT_FILE.
"""

import json
import os
import ssl
import sys
import time
from collections import defaultdict
from http.client import HTTPSConnection
from statistics import median
from typing import Any

ROUNDS = 30
WARM_UP = 2
times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))


def connect(address: str, *, is_node: bool) -> HTTPSConnection:
    trust = ssl.create_default_context()
    # A node's certificate does not have its address.
    trust.check_hostname = not is_node
    return HTTPSConnection(address, context=trust, timeout=300)


def main(gateway: str, node: str, image: str) -> None:
    ways = {"gateway": connect(gateway, is_node=False), "node": connect(node, is_node=True)}
    headers = {"Authorization": f"Bearer {os.environ['FIRESTEEL_TOKEN']}"}

    def call(way: str, row: str, line: str, wish: object = None) -> Any:
        method, path = line.split()
        body = None if wish is None else json.dumps(wish).encode()
        began = time.perf_counter()
        ways[way].request(method, path, body, headers)
        response = ways[way].getresponse()
        text = response.read()
        times[row][way].append((time.perf_counter() - began) * 1000)
        if response.status >= 300:
            sys.exit(f"{line}: {response.status} {text.decode()}")
        return json.loads(text or "null")

    for turn in range(WARM_UP + ROUNDS):
        for way in sorted(ways, reverse=turn % 2 == 0):
            # A server closes a connection that has been idle for 10 seconds.
            ways[way].close()
            call(way, "", "GET /v1/pools")
            sandbox = "/v1/sandboxes/" + call(way, "create", "POST /v1/sandboxes", {"image": image})["id"]
            for row in ("first exec", "exec"):
                call(way, row, f"POST {sandbox}/exec", {"command": ["true"]})
            call(way, "preview URL, which needs no VM", f"POST {sandbox}/previews", {"port": 80})
            call(way, "", f"DELETE {sandbox}")
    del times[""]
    for row, sides in times.items():
        through, direct = (median(sides[way][WARM_UP:]) for way in ways)
        print(f"{row}: {direct:.2f} ms at the node, {through:.2f} ms at the gateway ({through / direct - 1:+.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
