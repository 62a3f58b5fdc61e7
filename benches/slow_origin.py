"""An origin that takes its time and counts its calls. Usage: slow_origin.py PORT

/DELAY_MS/STATUS/MAX_AGE/anything answers so. /calls gives the time of each call since it was last
asked. /download/MIB, /chunked/MIB and any POST move large bodies, and /drip/MIB/SECONDS takes its time.
"""

import asyncio
import json
import sys
import time
from email.utils import formatdate

MIB = 1 << 20
calls: list[float] = []


def head(status: str, length: int, extra: str = "") -> bytes:
    return f"HTTP/1.1 {status} X\r\ncontent-length: {length}\r\n{extra}\r\n".encode()


async def answer(request: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    method, target, _ = request.split(" ", 2)
    parts = target.split("/")[1:]
    if method == "POST":
        left = int(request.lower().split("content-length:")[1].split()[0])
        while left:
            left -= len(await reader.readexactly(min(left, MIB)))
        writer.write(head("200", 0))
    elif parts[0] == "calls":
        body = json.dumps(calls).encode()
        calls.clear()
        writer.write(head("200", len(body)) + body)
    elif parts[0] == "download":
        writer.write(head("200", int(parts[1]) * MIB, "cache-control: max-age=60\r\n"))
        for _ in range(int(parts[1])):
            writer.write(bytes(MIB))
            await writer.drain()
    elif parts[0] == "drip":
        calls.append(time.time())
        writer.write(head("200", int(parts[1]) * MIB, "cache-control: max-age=60\r\n"))
        for _ in range(32):
            writer.write(bytes(int(parts[1]) * MIB // 32))
            await asyncio.sleep(int(parts[2]) / 32)
    elif parts[0] == "chunked":
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\ncache-control: max-age=60\r\n\r\n")
        for size in [MIB] * int(parts[1]) + [0]:
            writer.write(b"%x\r\n%s\r\n" % (size, bytes(size)))
            await writer.drain()
    else:
        called = time.time()
        calls.append(called)
        await asyncio.sleep(int(parts[0]) / 1000)
        lifetime = f"cache-control: max-age={parts[2]}\r\n" if parts[2] != "-" else ""
        lifetime += f"date: {formatdate(usegmt=True)}\r\n"
        body = f"{called:.3f}".encode()
        writer.write(head(parts[1], len(body), lifetime) + body)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            await answer((await reader.readuntil(b"\r\n\r\n")).decode(), reader, writer)
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
