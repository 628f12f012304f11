"""Run code that a model has written, with no network and a time limit, and tell the model what went wrong."""

from firesteel import Client

# These stand for a model's first answer, and for its answer to the error.
ANSWERS = ["statistics.mean(prices)", "import statistics\nstatistics.mean(prices)"]

with Client().create(image="python:3.13-slim", network={"offline": True}) as box:
    box.run_code("prices = [10, 15]")
    for code in ANSWERS:
        execution = box.run_code(code, timeout_seconds=60)
        if error := execution["error"]:
            print(f"{error['name']}: {error['value']}")
        else:
            print(execution["results"][-1]["text"])
