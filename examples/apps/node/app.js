// Greets whoever asks, on port 8000.
require("node:http")
  .createServer((_, response) => response.end("Hello from Node\n"))
  .listen(8000, () => console.log("listening"));
