"""What three nodes do to their origin and their clients: stampedes, expiry, junk and failure."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from statistics import median

from load import Client, Load, Response, start, table
from servers import Lab, Server, fetch

NODES = 3
KINDS = ["Levee", "nginx", "HAProxy", "Varnish"]


def calls(origin: Server) -> list[float]:
    times: list[float] = json.loads(fetch(origin.port, "/calls")[1])
    return times


def start_fleet(lab: Lab, kind: str, origin: Server, route: str = "") -> list[Server]:
    if kind == "Levee":
        redis = lab.redis()
        return [lab.levee(origin, redis, route=route) for _ in range(NODES)]
    peers: dict[str, Callable[[Server], Server]] = {
        "nginx": lab.nginx,
        "HAProxy": lab.haproxy,
        "Varnish": lab.varnish,
    }
    return [peers[kind](origin) for _ in range(NODES)]


async def connect(nodes: list[Server], count: int) -> list[Client]:
    return [await Client.to(nodes[number % len(nodes)].port) for number in range(count)]


async def send_all(nodes: list[Server], paths: list[str], clients: int) -> list[Response]:
    async def share(client: Client, own: list[str]) -> list[Response]:
        return [await client.send(path) for path in own]

    shares = [share(client, paths[at::clients]) for at, client in enumerate(await connect(nodes, clients))]
    return [response for responses in await asyncio.gather(*shares) for response in responses]


async def stampede(nodes: list[Server], origin: Server) -> list[object]:
    clients, fetches, slowest = await connect(nodes, 300), [], []
    for key in range(5):
        responses = await asyncio.gather(*(client.send(f"/100/200/60/cold-{key}") for client in clients))
        fetches.append(len(calls(origin)))
        slowest.append(max(response.seconds for response in responses))
    return [max(fetches), f"{median(slowest) / 0.1:.2f}"]


async def hot_expiry(nodes: list[Server], origin: Server) -> list[object]:
    path, clients = "/200/200/2/hot", await connect(nodes, 30)
    await asyncio.gather(*(client.send(path) for client in clients))
    end, seen = time.monotonic() + 12, Counter[str]()

    async def steady(client: Client) -> None:
        await asyncio.sleep(random.random() / 50)
        while time.monotonic() < end:
            response = await client.send(path)
            # The body is the time at which the origin was called, and it answers 0.2 s later.
            is_stale = time.time() - float(response.body) > 2.2 or "ttl=-" in response.head
            seen.update(requests=1, waited=response.seconds > 0.05 or "fwd=" in response.head, stale=is_stale)
            await asyncio.sleep(0.02)

    await asyncio.gather(*map(steady, clients))
    return [len(calls(origin)), seen["requests"], seen["waited"], seen["stale"]]


async def junk_flood(nodes: list[Server], origin: Server) -> list[object]:
    is_guarded = nodes[0].name == "Levee"
    if is_guarded:
        nodes[0].admin("PUT", "/v1/guards/api", "".join(f"0/200/60/{n}\n" for n in range(100_000)).encode())
    await send_all(nodes, [f"/0/404/-/{random.getrandbits(64)}" for _ in range(20_000)], 60)
    reached = len(calls(origin))
    known = await send_all(nodes, [f"/0/200/60/{n}" for n in range(0, 100_000, 20)], 60)
    return [reached, sum(response.status != 200 for response in known)]


async def failing_origin(nodes: list[Server], origin: Server) -> list[object]:
    await send_all(nodes, [f"/0/500/-/{key}" for key in range(3000)], 30)
    return [len(calls(origin))]


def compare(
    title: str, columns: list[str], scenario: Callable[[list[Server], Server], object], route: str = ""
) -> None:
    rows: list[list[object]] = []
    for kind in KINDS:
        with Lab(pin=False) as lab:
            origin = lab.slow_origin()
            running = scenario(start_fleet(lab, kind, origin, route), origin)
            assert asyncio.iscoroutine(running)
            rows.append([kind, *asyncio.run(running)])
    table(title, ["", *columns], rows)


def rate_limit() -> None:
    with Lab(pin=False) as lab:
        origin, redis = lab.slow_origin(), lab.redis()
        nodes = [lab.levee(origin, redis, limits="rate = 200") for _ in range(NODES)]

        def flood(name: str, targets: list[Server]) -> list[object]:
            calls(origin)
            started = time.time()
            for wrk in [start(lab, node.port, Load("/0/200/60/", "distinct"), 6, 100) for node in targets]:
                wrk.finish()
            seconds = Counter(int(called - started) for called in calls(origin))
            time.sleep(2.5)
            return [name, min(seconds[n] for n in range(6)), max(seconds.values())]

        rows = [flood("All three nodes", nodes), flood("One node of three", nodes[:1])]
        redis.stop()
        rows.append(flood("All three, Redis killed", nodes))
    table("A flood of distinct keys with rate = 200", ["Flood on", "Fewest calls in a second", "Most"], rows)


SCENARIOS: dict[str, Callable[[], None]] = {
    "stampede": lambda: compare(
        "300 clients ask for one cold key that takes 100 ms",
        ["Origin fetches", "Slowest wait over the origin's time"],
        stampede,
    ),
    "expiry": lambda: compare(
        "One key with max-age=2 and a 200 ms origin, for 12 s",
        ["Origin fetches", "Requests", "Waited", "Stale"],
        hot_expiry,
    ),
    "junk": lambda: compare(
        "20,000 random ids, with 100,000 known",
        ["Reached the origin", "Known ids refused"],
        junk_flood,
        "guard = { capacity = 100000 }",
    ),
    "failing": lambda: compare(
        "3,000 distinct requests to an origin that answers 500", ["Reached the origin"], failing_origin
    ),
    "rate": rate_limit,
}
