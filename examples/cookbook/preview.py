"""Start a web app in a sandbox, and print a URL for it. The server needs `--listen`."""

from firesteel import Client

with Client().create(image="python:3.13-slim") as box:
    box.write_file("/site/index.html", "<h1>Hello from a VM</h1>")
    app = box.spawn("python3 -u -m http.server 8000", workdir="/site")
    # Its first output says that it listens.
    next(app.output())
    print(box.preview(8000, seconds=600)["url"])
    input("Press Enter to delete the sandbox.")
