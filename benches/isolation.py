"""What slow bodies, slow readers and large jobs cost one node's other requests."""

import asyncio
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fleet import calls
from load import table
from servers import Lab, Server, fetch

MIB = 1 << 20


async def download(port: int, path: str, pause: float = 0, headers: str = "") -> tuple[float, float, int]:
    """The seconds to the body's first byte and to its last, and its size. It pauses after each 16 KiB."""
    loop, began = asyncio.get_running_loop(), time.monotonic()
    first, size, head = 0.0, 0, b""
    with socket.socket() as connection:
        connection.setblocking(False)
        if pause:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        await loop.sock_connect(connection, ("127.0.0.1", port))
        request = f"GET {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n{headers}\r\n"
        await loop.sock_sendall(connection, request.encode())
        while piece := await loop.sock_recv(connection, 16384 if pause else MIB):
            if not first:
                head += piece
                piece = head.partition(b"\r\n\r\n")[2]
                first = time.monotonic() - began if piece else 0
            size += len(piece)
            await asyncio.sleep(pause)
    return first, time.monotonic() - began, size


def slow_body() -> None:
    async def crowd(server: Server) -> list[tuple[float, float, int]]:
        return await asyncio.gather(*(download(server.port, "/drip/5/3") for _ in range(50)))

    rows: list[list[object]] = []
    with Lab() as lab:
        origin = lab.slow_origin()
        for server in [lab.levee(origin, lab.redis()), lab.nginx(origin), lab.varnish(origin)]:
            firsts, lasts, sizes = zip(*asyncio.run(crowd(server)), strict=True)
            whole = sum(size == 5 * MIB for size in sizes)
            rows.append([server.name, len(calls(origin)), f"{max(firsts):.2f}", f"{max(lasts):.2f}", whole])
    table(
        "50 clients ask for one cold 5 MiB body that takes 3 s",
        ["Server", "Origin fetches", "Latest first byte, s", "Latest last byte, s", "Whole bodies"],
        rows,
    )


def slow_readers() -> None:
    async def crowd(server: Server, readers: int, kind: str) -> None:
        async def read(number: int) -> None:
            await asyncio.sleep(number * 3 / readers)
            await download(server.port, f"/{kind}/6/{number}", 0.08)

        reading = [asyncio.create_task(read(number)) for number in range(readers)]
        await asyncio.wait(reading, timeout=8)
        for task in reading:
            task.cancel()

    rows: list[list[object]] = []
    for l1_mib, kind, is_shared in [(64, "download", False), (64, "chunked", True), (256, "download", True)]:
        with Lab() as lab:
            redis = lab.redis() if is_shared else None
            node = lab.levee(lab.slow_origin(), redis, f'l1.max_size = "{l1_mib}MiB"')
            asyncio.run(crowd(node, 150, kind))
            bodies = {"download": "sized", "chunked": "chunked"}[kind] + ", with Redis" * is_shared
            rows.append([l1_mib, bodies, node.memory_mib("VmHWM"), 1.2 * l1_mib + 32])
    table(
        "150 clients read different 6 MiB entries at 200 KB/s",
        ["L1, MiB", "Bodies", "Peak resident, MiB", "The sizing rule, MiB"],
        rows,
    )


def slowest_during(node: Server, path: Callable[[int], str], work: Callable[[], object]) -> float:
    """The milliseconds of the slowest of the requests that are made, one by one, while `work` runs."""
    slowest, number = 0.0, 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while not running.done():
            number += 1
            slowest = max(
                slowest, asyncio.run(download(node.port, path(number), 0, "accept-encoding: br\r\n"))[1]
            )
            time.sleep(0.005)
        running.result()
    return slowest * 1000


def beside_work() -> None:
    with Lab(pin=False) as lab:
        node = lab.levee(lab.quick_origin(), lab.redis())
        urls = "".join(f"/fresh/100/warm-{number}\n" for number in range(1_000_000)).encode()

        def compress() -> None:
            def one(number: int) -> object:
                return fetch(node.port, f"/fresh/{MIB}/{number}", headers={"accept-encoding": "br"})

            with ThreadPoolExecutor(20) as pool:
                list(pool.map(one, range(120)))

        def warm() -> None:
            node.admin("POST", "/v1/warm", urls)
            time.sleep(3)

        cases: list[tuple[str, str, Callable[[int], str], Callable[[], object]]] = [
            ("Nothing", "hit", lambda _: "/fresh/1024/hit", lambda: time.sleep(3)),
            ("20 clients have 1 MiB bodies made into brotli", "miss", "/fresh/2048/{}".format, compress),
            ("A million URLs are sent to be warmed", "hit", lambda _: "/fresh/1024/hit", warm),
        ]
        rows: list[list[object]] = [
            [name, kind, slowest_during(node, path, work), int(node.metric("levee_redis_errors_total"))]
            for name, kind, path, work in cases
        ]
    table("Small requests beside other work", ["Meanwhile", "Request", "Slowest, ms", "Redis errors"], rows)


SCENARIOS: dict[str, Callable[[], None]] = {
    "slow-body": slow_body,
    "slow-readers": slow_readers,
    "beside-work": beside_work,
}
