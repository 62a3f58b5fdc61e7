"""Builds Levee with profile-guided optimisation, into target/optimised/levee.

An instrumented build serves a mix of traffic on loopback, and the counts that it leaves guide a second
build. The mix is not the benchmarks' own: its paths, sizes and headers differ.
"""

import os
import shutil
import subprocess
from pathlib import Path

from load import Load, run
from servers import OPTIMISED, ROOT, Lab, Server

FOLDER = OPTIMISED.parent
CURL = {"User-Agent": "curl/8.14.1", "Accept": "*/*"}
APP = {"User-Agent": "okhttp/5.1.0", "Accept": "application/json", "Accept-Encoding": "gzip", "X-Trace": "1"}
MIX = [
    Load("/fresh/100/v1/users/", "zipf", 2000, CURL),
    Load("/fresh/3000/v1/search?sort=name&page=", "zipf", 500, APP),
    Load("/fresh/20000/v1/reports/", "cycle", 50),
    Load("/vary/3000/v1/articles/", "cycle", 100, {**APP, "Accept-Language": "fr"}),
    Load("/fresh/3000/v1/etags/", headers={**CURL, "If-Modified-Since": "Fri, 01 Jan 2100 00:00:00 GMT"}),
    Load("/fresh/3000/v1/streams/", http2=True),
    Load("/fresh/3000/v1/orders/", "distinct", headers=CURL),
    Load("/missing/v1/users/", "distinct", headers=APP),
    Load("/private/100/v1/me/", headers={**CURL, "Authorization": "Bearer training"}),
    Load("/private/3000/v1/baskets/", "cycle", 1000, APP),
    Load("/write/v1/orders/", "distinct", method="DELETE"),
]


def rustc(*arguments: str) -> str:
    return subprocess.check_output(["rustc", *arguments], text=True, cwd=ROOT)


def about_rustc(field: str) -> str:
    return rustc("-vV").split(f"{field}: ")[1].split()[0]


def profdata() -> str:
    """The profile's format is that of the compiler's own LLVM."""
    bundled = Path(rustc("--print", "target-libdir").strip()).parent / "bin/llvm-profdata"
    return str(bundled) if bundled.exists() else f"llvm-profdata-{about_rustc('LLVM version').split('.')[0]}"


def build(flag: str) -> Path:
    # Naming the target keeps the flag away from build scripts.
    host = about_rustc("host")
    flags = "\x1f".join([*os.environ.get("RUSTFLAGS", "").split(), flag])
    command = ["cargo", "build", "--locked", "--release", "--target", host, "--target-dir", str(FOLDER)]
    subprocess.run(command, check=True, cwd=ROOT, env={**os.environ, "CARGO_ENCODED_RUSTFLAGS": flags})
    return FOLDER / host / "release/levee"


def serve(lab: Lab, node: Server, loads: list[Load]) -> None:
    for load in loads:
        run(lab, node.port, load, 2, connections=48)
    # The counts are written only at a clean exit.
    node.process.terminate()
    if node.process.wait() != 0:
        raise RuntimeError("the instrumented build did not stop cleanly")


def train(program: Path) -> None:
    with Lab(pin=False) as lab:
        origin, redis = lab.quick_origin(), lab.redis()
        cert, key = lab.certificate()

        def node(redis: Server | None, top: str = "") -> Server:
            return lab.levee(origin, redis, f"workers = 1\n{top}", program=program)

        serve(lab, node(redis), MIX)
        serve(lab, node(redis, "l1.max_size = 0"), MIX[:2])
        serve(lab, node(None, 'l1.max_size = "16MiB"'), MIX)
        secure = Load("/fresh/3000/v1/users/", headers=CURL, scheme="https")
        serve(lab, node(None, f'tls = {{ cert = "{cert}", key = "{key}" }}'), [secure])


def main() -> None:
    counts, profile = FOLDER / "counts", FOLDER / "levee.profdata"
    shutil.rmtree(counts, ignore_errors=True)
    train(build(f"-Cprofile-generate={counts}"))
    subprocess.run([profdata(), "merge", "--output", str(profile), str(counts)], check=True)
    OPTIMISED.unlink(missing_ok=True)
    shutil.copy(build(f"-Cprofile-use={profile}"), OPTIMISED)
    print(f"Built {OPTIMISED}")


if __name__ == "__main__":
    main()
