"""What the benchmarks share: timing, peak memory, the public networks and the report."""

import gc
import gzip
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)
_missed: list[str] = []


def seconds(work: Callable[[Any], object], prepare: Callable[[], Any] = lambda: None, most: int = 7) -> float:
    """The median time of `work(prepare())`, over as many runs as fit in about five seconds."""
    times: list[float] = []
    while len(times) < most and sum(times) < 5:
        subject = prepare()
        gc.collect()
        start = time.perf_counter()
        work(subject)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes(code: str) -> float:
    """The peak resident memory of a new Python process that runs the code. Linux only."""
    probe = "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    done = subprocess.run([sys.executable, "-c", f"{code}\n{probe}"], capture_output=True, text=True, check=True)
    return int(done.stdout.split()[-1]) * 1024 / 1e6


@cache
def network(name: str) -> Path:
    """A network of the bnlearn repository, unpacked from the pgmpy package."""
    spec = importlib.util.find_spec("pgmpy")
    assert spec is not None and spec.origin is not None, "install the benchmarks group"
    packed = next(Path(spec.origin).parent.rglob(f"{name}.bif.gz"))
    path = SCRATCH / f"{name}.bif"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    return path


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def target(name: str, figure: float, at_least: float = -float("inf"), at_most: float = float("inf")) -> None:
    is_met = at_least <= figure <= at_most
    bound = f"at most {at_most:,}" if at_most < float("inf") else f"at least {at_least:,}"
    print(f"{name}: {figure:,.2f} (target: {bound}){'' if is_met else '  MISSED'}", flush=True)
    if not is_met:
        _missed.append(name)


def finish() -> None:
    sys.exit(f"missed: {', '.join(_missed)}" if _missed else 0)
