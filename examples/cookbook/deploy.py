"""Deploy by swapping a code disk under a running sandbox, and roll back by swapping the old one in."""

import tempfile
from pathlib import Path

from firesteel import Client

client = Client()


def pack(source: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_text(source)
        return client.create_disk(folder)


first, second = pack("print('version 1')"), pack("print('version 2')")
with client.create(image="python:3.13-slim") as box:
    for disk in first, second, first:
        box.attach_disk(disk, "/app")
        print(box.exec("python3 /app/main.py").stdout, end="")
