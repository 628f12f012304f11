"""Greets whoever asks, on port 8000."""

from http.server import BaseHTTPRequestHandler, HTTPServer


class Greeter(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"Hello from Python\n")


server = HTTPServer(("", 8000), Greeter)
print("listening", flush=True)
server.serve_forever()
