"""Set a sandbox up once, try each attempt in a fork of it, and keep the fork that does best."""

import asyncio

from firesteel import AsyncClient, AsyncSandbox

ATTEMPTS = [
    "def middle(xs): return xs[0]",
    "def middle(xs): return sorted(xs)[len(xs) // 2]",
    "def middle(xs): return xs[len(xs) // 2]",
]


async def score(box: AsyncSandbox, attempt: str) -> int:
    await box.write_file("/solution.py", attempt)
    execution = await box.run_code(f"{attempt}\nsum(middle(xs) == wanted for xs, wanted in cases)")
    return 0 if execution["error"] else int(execution["results"][-1]["text"])


async def main() -> None:
    async with await AsyncClient().create(image="python:3.13-slim") as original:
        await original.run_code("cases = [([1], 1), ([1, 2, 3], 2), ([9, 1, 5], 5)]")
        forks = await original.fork(count=len(ATTEMPTS), lifetime={"ttl_seconds": 600})
    scores = await asyncio.gather(*map(score, forks, ATTEMPTS))
    print("scores:", scores)
    async with forks.pop(scores.index(max(scores))) as best:
        await asyncio.gather(*(it.delete() for it in forks))
        print("kept:", (await best.read_file("/solution.py")).decode())


asyncio.run(main())
