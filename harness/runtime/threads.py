"""Control the number of threads that torch uses."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import joblib
import psutil
import torch

T = TypeVar("T")

MIN_SAMPLE_INTERVAL_SECONDS = 0.1  # the operating system counts CPU time in steps of 0.01 s
LOAD_TOLERANCE = 0.3  # the fraction of a core that other processes may use before the core counts as busy


@contextmanager
def set_thread_count(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    if thread_count != previous_count:
        torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        if thread_count != previous_count:
            torch.set_num_threads(previous_count)


def run_in_thread_pool(tasks: Iterable[Callable[[], T]], max_workers: int) -> Iterator[T]:
    """Run `tasks` concurrently and yield their results in order. The workers divide torch's threads equally.

    For small operations, one task per core is faster than torch's intra-op parallelism.
    """
    worker_count = min(max_workers, torch.get_num_threads())
    with set_thread_count(torch.get_num_threads() // worker_count):
        yield from joblib.Parallel(worker_count, backend="threading", return_as="generator", batch_size=1)(
            joblib.delayed(task)() for task in tasks
        )


@dataclass(frozen=True)
class _CpuSample:
    wall_seconds: float
    core_count: int  # the cores that this process may use
    external_cpu_seconds: float  # the CPU time of other processes on those cores, plus a constant offset

    @classmethod
    def from_system(cls) -> "_CpuSample":
        cpu_times, process = psutil.cpu_times(percpu=True), psutil.Process()
        core_indices = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(cpu_times))
        busy_seconds = (times.user + times.system for index, times in enumerate(cpu_times) if index in core_indices)
        return cls(time.perf_counter(), len(core_indices), sum(busy_seconds) - time.process_time())


class IdleCoreMonitor:
    """Tracks how many cores other processes leave idle. A torch thread that waits for a core stalls all the others."""

    def __init__(self) -> None:
        self._last_sample = _CpuSample.from_system()
        self._idle_core_count = self._last_sample.core_count

    def use_idle_cores(self) -> AbstractContextManager[None]:
        """Return a context manager that limits torch threads to the idle core count since the previous CPU sample.

        At least half of the threads remain, because a saturated machine allots CPU time per runnable thread.
        """
        if time.perf_counter() - self._last_sample.wall_seconds >= MIN_SAMPLE_INTERVAL_SECONDS:
            previous, current = self._last_sample, _CpuSample.from_system()
            external_seconds = current.external_cpu_seconds - previous.external_cpu_seconds
            external_load = external_seconds / (current.wall_seconds - previous.wall_seconds)
            self._last_sample, self._idle_core_count = current, int(current.core_count - external_load + LOAD_TOLERANCE)
        max_thread_count = torch.get_num_threads()
        return set_thread_count(min(max_thread_count, max(1, max_thread_count // 2, self._idle_core_count)))
