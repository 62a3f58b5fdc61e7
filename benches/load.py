"""Making load: wrk and h2load for volume, and a small client that sees each response."""

import asyncio
import re
import signal
import subprocess
import time
from dataclasses import dataclass, field, replace

from servers import ROOT, Lab, pinned

CONNECTIONS = 128
# In seconds: a turn under load, and the pause in which its last requests are answered.
TURN, SETTLING = 0.1, 0.01


@dataclass(frozen=True)
class Load:
    path: str
    pattern: str = "cycle"
    keys: int = 1
    headers: dict[str, str] = field(default_factory=dict)
    scheme: str = "http"
    http2: bool = False
    method: str = "GET"

    def anew(self) -> "Load":
        """For the distinct pattern, the same load on keys that no run has used."""
        return replace(self, keys=time.time_ns() // 1000 % 10**11) if self.pattern == "distinct" else self


@dataclass
class Run:
    requests: int
    seconds: float
    p99_ms: float | None
    bad_statuses: int
    socket_errors: int


@dataclass
class Generator:
    process: subprocess.Popen[str]
    load: Load
    seconds: int

    def finish(self) -> Run:
        report = self.process.communicate()[0]
        if self.load.http2:
            done, failed = map(int, re.findall(r"(\d+) succeeded, (\d+) failed", report)[0])
            return Run(done, self.seconds, None, failed, 0)
        requests, micros, p99, statuses, errors = map(int, report.split("RESULT")[1].split())
        return Run(requests, micros / 1e6, p99 / 1e3, statuses, errors)


def command_for(port: int, load: Load, seconds: int, connections: int) -> list[str]:
    site = f"{load.scheme}://127.0.0.1:{port}"
    if load.http2:
        return ["h2load", "-c16", "-m8", f"-D{seconds}", f"{site}{load.path}1"]
    headers = [word for name, value in load.headers.items() for word in ("-H", f"{name}: {value}")]
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", *headers]
    script = ["-s", str(ROOT / "benches/requests.lua")]
    return ["wrk", *options, *script, site, "--", load.pattern, str(load.keys), load.path, load.method]


def start(lab: Lab, port: int, load: Load, seconds: int, connections: int = CONNECTIONS) -> Generator:
    command = pinned(lab.load_core, command_for(port, load.anew(), seconds, connections))
    return Generator(subprocess.Popen(command, stdout=subprocess.PIPE, text=True), load, seconds)


def run(lab: Lab, port: int, load: Load, seconds: int, connections: int = CONNECTIONS) -> Run:
    return start(lab, port, load, seconds, connections).finish()


def run_in_turns(lab: Lab, ports: list[int], load: Load, seconds_each: int) -> list[Run]:
    """One load generator for each port, all paused but one, so that a drift in the machine's speed hits all alike."""
    seconds = seconds_each * len(ports)
    end, generators = time.monotonic() + seconds, []

    def take_turn(generator: Generator) -> None:
        generator.process.send_signal(signal.SIGCONT)
        time.sleep(TURN)
        generator.process.send_signal(signal.SIGSTOP)
        time.sleep(SETTLING)

    try:
        for port in ports:
            generators.append(start(lab, port, load, seconds))
            take_turn(generators[-1])
        # Each goes on until its own time is up, which is later for those that started later.
        while time.monotonic() < end + len(ports) * (TURN + SETTLING):
            for generator in generators:
                take_turn(generator)
    finally:
        for generator in generators:
            generator.process.send_signal(signal.SIGCONT)
    return [generator.finish() for generator in generators]


def fill(lab: Lab, port: int, path: str, keys: int) -> None:
    """Requests each of a load's keys once."""
    for first in range(1, keys + 1, 100_000):
        urls = [f"http://127.0.0.1:{port}{path}{key}" for key in range(first, min(first + 100_000, keys + 1))]
        command = [
            "h2load",
            "--h1",
            "-c1",
            "-m16",
            f"-n{len(urls)}",
            "-i",
            lab.write("urls", "\n".join(urls)),
        ]
        subprocess.run(pinned(lab.load_core, command), capture_output=True, check=True)


@dataclass
class Response:
    status: int
    head: str
    body: bytes
    seconds: float


class Client:
    """One connection that is kept alive."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    @classmethod
    async def to(cls, port: int) -> "Client":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def send(self, path: str, method: str = "GET", headers: str = "", body: str = "") -> Response:
        started = time.perf_counter()
        length = f"content-length: {len(body)}\r\n" if body else ""
        self.writer.write(f"{method} {path} HTTP/1.1\r\nhost: bench\r\n{headers}{length}\r\n{body}".encode())
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        received = await self.reader.readexactly(int(head.split("content-length:")[1].split()[0]))
        return Response(int(head[9:12]), head, received, time.perf_counter() - started)


def table(title: str, columns: list[str], rows: list[list[object]]) -> None:
    def line(cells: list[object]) -> str:
        return (
            "| "
            + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
            + " |"
        )

    print(
        f"\n### {title}\n",
        line([*columns]),
        "|" + "---|" * len(columns),
        *map(line, rows),
        sep="\n",
        flush=True,
    )
