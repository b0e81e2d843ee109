"""Repeats an attention layer when an engine reaches a step of interest, and prints its times."""

import fcntl
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from small_model import VOCABULARY

CONTEXT, CHUNK, SHORT_CHUNK, BATCH = 16384, 4096, 512, 32
# The first request must still be there when the last prompt is through.
NEW_TOKENS = BATCH * (CONTEXT // CHUNK + 1)
LONGEST = CONTEXT + 2 * SHORT_CHUNK
CALLS, ROUNDS, HEAD_START_CYCLES = 10, 5, 100_000_000
COLUMNS = "layer", "step", "host_us", "device_us", "launches"


class Case(NamedTuple):
    heads: int
    cache: str
    backend: str


def reach_every_step(generate: Callable[[list[list[int]], int], Any]) -> None:
    """The first request is not timed. Engines compile some of their kernels at their first use."""
    single = 1, CONTEXT + SHORT_CHUNK, 2
    for count, length, new in (single, (BATCH, CONTEXT, NEW_TOKENS), (1, CONTEXT, 2), single):
        generate(torch.randint(VOCABULARY, (count, length)).tolist(), new)


def step_name(positions: torch.Tensor) -> str | None:
    rows = len(positions)
    if rows in (1, BATCH) and CONTEXT <= positions.min() < CONTEXT + SHORT_CHUNK:
        return f"decode/{rows}"
    first = {CHUNK: CONTEXT - CHUNK, SHORT_CHUNK: CONTEXT}.get(rows)
    if first is not None and positions[0] == first and positions[-1] == first + rows - 1:
        return f"prefill/{rows}"
    return None


def measure(call: Callable[[], Any]) -> tuple[float, float, list[tuple[str, float]]]:
    """Microseconds on the host and on the device, and those of each launch."""
    host, device = [], []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        torch.cuda._sleep(HEAD_START_CYCLES)  # so that the device never waits for the host
        start.record()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        host.append((time.perf_counter() - began) * 1e6 / CALLS)
        end.record()
        end.synchronize()
        device.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(host), statistics.median(device), launches_of(call)


def launches_of(call: Callable[[], Any]) -> list[tuple[str, float]]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [(e.name, e.device_time) for e in profile.events() if e.device_type.name == "CUDA"]


class Timer:
    """Engines share a lock while they fill their caches. Then each has it, and the GPU, alone."""

    def __init__(self, case: Case, lock_path: str, shows_launches: bool) -> None:
        self.case, self.lock_path, self.shows_launches = case, lock_path, shows_launches
        self.timed: set[tuple[int, str]] = set()

    def share_gpu(self) -> None:
        """Call this in the process that runs the model. It keeps the lock until it ends."""
        self.lock = open(self.lock_path, "w")  # noqa: SIM115
        fcntl.flock(self.lock, fcntl.LOCK_SH)

    def _wait_for_turn(self, call: Callable[[], Any]) -> None:
        launches_of(call)  # the profiler is slow to start
        torch.cuda.empty_cache()
        fcntl.flock(self.lock, fcntl.LOCK_UN)
        fcntl.flock(self.lock, fcntl.LOCK_EX)

    def offer(self, index: int, layer: Any, positions: Any, call: Callable[[], Any]) -> None:
        """Of GLM-5's layers, the second has no indexer, and shares the selection of the first."""
        is_wanted = index == 0 or getattr(layer, "indexer", True) is None
        step = step_name(positions) if is_wanted else None
        if step is None or (index, step) in self.timed:
            return
        if not self.timed:
            if step != f"decode/{BATCH}":
                return
            self._wait_for_turn(call)
        self.timed.add((index, step))
        host, device, launches = measure(call)
        figures = f"{host:.0f}", f"{device:.1f}", len(launches)
        print(*self.case, index, step, *figures, sep="\t", flush=True)
        for name, duration in launches * self.shows_launches:
            print(f"    {duration:7.1f}  {name[:90]}", flush=True)
