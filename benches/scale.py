"""Levee alone, on large inputs: memory, connections, purging, warming, guards and Redis outages."""

import asyncio
import json
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable
from itertools import product
from statistics import median

from fleet import calls
from load import Client, Load, fill, run, start, table
from servers import LEVEE, TOKEN, Lab, Server, redis_memory_mib


def command(node: Server, *words: str) -> float:
    """Runs a client command, and gives the seconds that it took."""
    started = time.perf_counter()
    environment = {**os.environ, "LEVEE_ADMIN_TOKEN": TOKEN}
    subprocess.run(
        [LEVEE, *words, "--admin", f"127.0.0.1:{node.second_port}"],
        env=environment,
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - started


def memory() -> None:
    rows: list[list[object]] = []
    limit = 256
    for size, workers in product([100, 2048, 65536, 1 << 20], [1, 8]):
        with Lab(pin=workers == 1) as lab:
            node = lab.levee(
                lab.quick_origin(), lab.redis(), f'l1.max_size = "{limit}MiB"\nworkers = {workers}'
            )
            idle = node.memory_mib()
            while node.metric("levee_l1_evictions_total") <= node.metric("levee_l1_entries"):
                run(lab, node.port, Load(f"/fresh/{size}/", "distinct"), 5)
            entries = node.metric("levee_l1_entries")
            overhead = (node.memory_mib() - idle) * 2**20 / entries - size
            rows.append(
                [
                    f"{size:,}",
                    workers,
                    f"{entries:,.0f}",
                    node.memory_mib("VmHWM"),
                    f"{overhead:,.0f}" * (size < 65536),
                ]
            )
    columns = [
        "Body bytes",
        "Workers",
        "Entries",
        "Peak resident MiB",
        "Bytes an entry, besides its body",
    ]
    table(f"Endless distinct misses into {limit} MiB", columns, rows)


def many_entries() -> None:
    with Lab() as lab:
        node = lab.levee(lab.quick_origin(), None, top='l1.max_size = "4GiB"')
        rows: list[list[object]] = []
        for keys in [1, 100_000, 1_000_000]:
            fill(lab, node.port, "/fresh/100/", keys)
            before = node.cpu_seconds()
            result = run(lab, node.port, Load("/fresh/100/", "cycle", keys), 10)
            rows.append([f"{keys:,}", (node.cpu_seconds() - before) * 1e6 / result.requests, result.p99_ms])
    table("A 100-byte hit, with every entry asked for in turn", ["Entries", "µs a request", "p99 ms"], rows)


def connections() -> None:
    async def hold(node: Server) -> list[object]:
        before = node.memory_mib()
        clients = [await Client.to(node.port) for _ in range(10_000)]
        statuses = [(await client.send("/fresh/1024/1")).status for client in clients * 2]
        return [
            len(clients),
            sum(status != 200 for status in statuses),
            (node.memory_mib() - before) * 1024 / len(clients),
        ]

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Lab() as lab:
        row = asyncio.run(hold(lab.levee(lab.quick_origin(), lab.redis())))
    table("Open connections", ["Connections", "Errors", "KiB each"], [row])


def streaming() -> None:
    rows: list[list[object]] = []
    with Lab() as lab:
        origin, upload = lab.slow_origin(), lab.folder / "upload"
        upload.touch()
        os.truncate(upload, 1 << 30)
        for name, arguments, path in [
            ("Download", [], "/download/1024"),
            ("Chunked download", [], "/chunked/1024"),
            ("Upload", ["-X", "POST", "-T", str(upload)], "/in"),
        ]:
            node = lab.levee(origin, None)
            before, started = node.memory_mib("VmHWM"), time.perf_counter()
            curl = ["curl", "-sSf", "--noproxy", "*", *arguments, f"http://127.0.0.1:{node.port}{path}"]
            subprocess.run(curl, check=True, stdout=subprocess.DEVNULL)
            rows.append([name, time.perf_counter() - started, node.memory_mib("VmHWM") - before])
    table("1 GiB through the gateway", ["", "Seconds", "MiB added"], rows)


async def purge(client: Client, selection: dict[str, list[str]]) -> float:
    response = await client.send(
        "/v1/purge", "POST", f"authorization: Bearer {TOKEN}\r\n", json.dumps(selection)
    )
    if response.status != 200:
        raise RuntimeError(f"a purge was answered {response.status}")
    return response.seconds * 1000


def purge_time() -> None:
    async def timed(node: Server, tag: str) -> list[float]:
        client = await Client.to(node.second_port)
        await purge(client, {"tags": ["unused"]})
        return [await purge(client, {"tags": [tag]}) for _ in range(100)]

    with Lab(pin=False) as lab:
        origin, redis = lab.quick_origin(), lab.redis()
        nodes = [lab.levee(origin, redis, top='l1.max_size = "1GiB"') for _ in range(3)]
        rows: list[list[object]] = []
        for entries in [1, 200_000]:
            for node in nodes:
                fill(lab, node.port, "/fresh/100/", entries)
            times = asyncio.run(timed(nodes[0], "size-100"))
            rows.append(
                [
                    f"{entries:,}",
                    f"{times[0]:.2f}",
                    f"{median(times):.2f}",
                    command(nodes[0], "purge", "--all") * 1000,
                ]
            )
    table(
        "An acknowledged tag purge on 3 nodes",
        ["Entries on each", "First, ms", "Median of 100, ms", "levee purge, ms"],
        rows,
    )


def purge_storm() -> None:
    async def storm(nodes: list[Server], seconds: int) -> int:
        async def steady(number: int) -> int:
            client, started, sent = await Client.to(nodes[number % 3].second_port), time.monotonic(), 0
            while time.monotonic() < started + seconds:
                sent += 1
                name = f"/changed/{started}/{number}/{sent}"
                await purge(client, {"tags" if number < 4 else "urls": [name]})
                await asyncio.sleep(started + sent / 50 - time.monotonic())
            return sent

        return sum(await asyncio.gather(*map(steady, range(24))))

    with Lab(pin=False) as lab:
        origin, redis = lab.quick_origin(), lab.redis()
        nodes = [lab.levee(origin, redis) for _ in range(3)]
        fill(lab, nodes[0].port, "/fresh/1024/", 10_000)
        rows: list[list[object]] = []
        for minute in range(3):
            sent = asyncio.run(storm(nodes, 60)) if minute else 0
            before = nodes[0].metric("levee_origin_calls_total")
            fill(lab, nodes[0].port, "/fresh/1024/", 10_000)
            misses = int(nodes[0].metric("levee_origin_calls_total") - before)
            marks = int(nodes[0].metric("levee_purge_marks"))
            rows.append([minute, sent, misses, marks, nodes[0].memory_mib(), redis_memory_mib(redis)])
    columns = ["Minute", "Purges", "Misses of 10,000 unrelated keys", "Marks", "Node MiB", "Redis MiB"]
    table("1,000 URL purges and 200 tag purges a second, on 3 nodes", columns, rows)


def warm() -> None:
    with Lab(pin=False) as lab:
        origin, redis = lab.quick_origin(), lab.redis()
        nodes = [lab.levee(origin, redis) for _ in range(3)]
        urls = lab.write("urls.txt", "\ufeff" + "".join(f"/fresh/2048/{key}\r\n" for key in range(1, 20_001)))
        seconds = command(nodes[0], "warm", "--file", urls)
        for node in nodes:
            fill(lab, node.port, "/fresh/2048/", 20_000)
        fetches = int(sum(node.metric("levee_origin_calls_total") for node in nodes))
    table(
        "levee warm, of 20,000 URLs",
        ["Seconds", "Origin fetches, after every node has served them all"],
        [[seconds, fetches]],
    )


def guard() -> None:
    with Lab(pin=False) as lab:
        origin, redis = lab.quick_origin(), lab.redis()
        settings = "guard = { capacity = 10000000, probe_rate = 0 }"
        nodes = [lab.levee(origin, redis, route=settings) for _ in range(3)]
        before = nodes[1].memory_mib()
        seconds = command(
            nodes[0], "guard", "load", "api", lab.write("ids", "".join(f"user-{n}\n" for n in range(10**7)))
        )
        added = nodes[1].memory_mib() - before
        while (judged := nodes[1].metric("levee_guard_verdicts_total")) < 1_000_000:
            run(lab, nodes[1].port, Load("/user-", "distinct"), 5)
        passed = nodes[1].metric("levee_guard_verdicts_total", '"known"') / judged
        size = nodes[1].admin("GET", "/v1/guards/api")["bytes"] / 1e6
    row: list[object] = [seconds, size, added, f"{passed:.4%}"]
    table(
        "levee guard load, of 10 million ids on 3 nodes",
        ["Seconds", "Filter MB", "Resident MiB added", "False positives"],
        [row],
    )


def junk_and_hit_ratio() -> None:
    working_set = Load("/fresh/2048/", "zipf", 50_000)
    with Lab() as lab:
        node = lab.levee(lab.quick_origin(), None, top='l1.max_size = "64MiB"', route="ttl = 3600")

        def hit_ratio(seconds: int) -> float:
            before = node.metric("levee_origin_calls_total", "success")
            result = run(lab, node.port, working_set, seconds, 16)
            return 100 - 100 * (node.metric("levee_origin_calls_total", "success") - before) / result.requests

        hit_ratio(20)
        quiet, during = hit_ratio(10), []
        while node.metric("levee_origin_calls_total", "not_found") < 1_000_000:
            flood = start(lab, node.port, Load("/missing/", "distinct"), 10)
            during.append(hit_ratio(10))
            flood.finish()
        row: list[object] = [quiet, min(during), hit_ratio(10)]
    table(
        "A Zipf working set's hit ratio under a million junk URLs",
        ["Before, %", "Worst during, %", "After, %"],
        [row],
    )


def redis_outages() -> None:
    async def endure(
        nodes: list[Server], fail: Callable[[], None], restore: Callable[[], None]
    ) -> list[object]:
        responses, running = [], True

        async def steady(number: int) -> None:
            client = await Client.to(nodes[number % 3].port)
            while running:
                responses.append(await client.send(f"/5/200/60/{time.time_ns() // 10**7}-{number // 6}"))

        load = asyncio.gather(*map(steady, range(24)))
        await asyncio.sleep(1)
        fail()
        await asyncio.sleep(5)
        await asyncio.to_thread(restore)
        back = time.monotonic()
        while not all([await asyncio.to_thread(node.metric, "levee_redis_up") for node in nodes]):
            await asyncio.sleep(0.05)
        resumed = time.monotonic() - back
        await asyncio.sleep(2)
        running = False
        await load
        return [
            len(responses),
            sum(r.status != 200 for r in responses),
            max(r.seconds for r in responses) * 1000,
            resumed,
        ]

    with Lab(pin=False) as lab:
        origin, redis = lab.slow_origin(), lab.redis()
        nodes = [lab.levee(origin, redis) for _ in range(3)]

        def restart() -> None:
            assert isinstance(redis.process.args, list)
            lab.start("Redis", list(map(str, redis.process.args)), None, redis.port)

        send = redis.process.send_signal
        frozen = asyncio.run(endure(nodes, lambda: send(signal.SIGSTOP), lambda: send(signal.SIGCONT)))
        killed = asyncio.run(endure(nodes, redis.stop, restart))
    columns = ["Redis", "Requests", "Failed", "Slowest, ms", "Sharing resumed after, s"]
    table(
        "Five seconds without Redis, under load",
        columns,
        [["Frozen", *frozen], ["Killed, restarted empty", *killed]],
    )


def takeover() -> None:
    async def wait_behind_a_dead_holder(nodes: list[Server]) -> float:
        holder, *others = [await Client.to(node.port) for node in nodes]
        doomed = asyncio.create_task(holder.send("/1000/200/60/key"))
        await asyncio.sleep(0.55)
        doomed.cancel()
        nodes[0].stop()
        responses = await asyncio.gather(*(other.send("/1000/200/60/key") for other in others))
        return max(response.seconds for response in responses) - 1

    with Lab(pin=False) as lab:
        origin, redis = lab.slow_origin(), lab.redis()
        seconds = asyncio.run(wait_behind_a_dead_holder([lab.levee(origin, redis) for _ in range(3)]))
        row: list[object] = [seconds, len(calls(origin)) - 1]
    table("A lease holder is killed just after a renewal", ["Replaced after, s", "Further fetches"], [row])


SCENARIOS: dict[str, Callable[[], None]] = {
    "memory": memory,
    "entries": many_entries,
    "connections": connections,
    "streaming": streaming,
    "purge": purge_time,
    "storm": purge_storm,
    "warm": warm,
    "guard": guard,
    "pollution": junk_and_hit_ratio,
    "outages": redis_outages,
    "takeover": takeover,
}
