"""The CPU time of a call, and the part of it that is spent in the model's passes."""

import multiprocessing
import os
import resource
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor, nn

from brittle.models.search.graph import SearchGraph

# Jobs are repeated in turn until they have taken this long together.
MIN_SECONDS, MAX_REPEATS = 2, 7


class Timing(NamedTuple):
    seconds: float
    mebibytes: float
    # None where the passes cannot be observed.
    model_seconds: float | None = None
    # What an attack achieved.
    strength: str = ""


class Job(NamedTuple):
    run: Callable[[], object]
    # Maps the result of `run` to `Timing.strength`. It is not timed.
    describe: Callable[[object], str] = lambda result: ""


class PassTimer:
    """Sums the time inside any outermost module, and in the backward pass from its output to its input."""

    def __init__(self) -> None:
        self.seconds, self._backward_start_time = 0.0, None
        self._depth = 0

    def install(self) -> None:
        # A graph replaces the module in an audit's search.
        for owner in (nn.Module, SearchGraph):
            owner.__call__ = self._wrap_forward(owner.__call__)
        for name in ("grad", "backward"):
            setattr(torch.autograd, name, self._wrap_backward(getattr(torch.autograd, name)))

    def _wrap_forward(self, call: Callable) -> Callable:
        return lambda module, *args, **kwargs: self._time_forward(call, module, *args, **kwargs)

    def _time_forward(self, call: Callable, module: nn.Module, *args: object, **kwargs: object) -> object:
        if self._depth or not args or type(args[0]) is not Tensor:
            return call(module, *args, **kwargs)
        self._depth, start_time = 1, time.process_time()
        try:
            if args[0].requires_grad and torch.is_grad_enabled():
                args[0].register_hook(self._stop_backward)
            output = call(module, *args, **kwargs)
        finally:
            self._depth, self.seconds = 0, self.seconds + time.process_time() - start_time
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(self._start_backward)
        return output

    def _wrap_backward(self, differentiate: Callable) -> Callable:
        """Stop the timer afterwards, since a backward pass for the weights never reaches the input."""

        def run_backward(*args: object, **kwargs: object) -> object:
            try:
                return differentiate(*args, **kwargs)
            finally:
                self._stop_backward()

        return run_backward

    def _start_backward(self, _: object = None) -> None:
        self._backward_start_time = self._backward_start_time or time.process_time()

    def _stop_backward(self, _: object = None) -> None:
        if self._backward_start_time:
            self.seconds, self._backward_start_time = (
                self.seconds + time.process_time() - self._backward_start_time,
                None,
            )


_jobs: Sequence[Job]


def time_in_python(jobs: Sequence[Job]) -> list[Timing]:
    """Return each job's best time. In a forked process, the first one's peak memory is its own."""
    global _jobs
    _jobs = jobs
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_time_jobs).result()


def _time_jobs() -> list[Timing]:
    timer, repeats = PassTimer(), []
    timer.install()
    while len(repeats) < MAX_REPEATS and sum(each.seconds for row in repeats for each in row) < MIN_SECONDS:
        repeats.append([_time_job(job, timer) for job in _jobs])
    return [min(timings)._replace(mebibytes=timings[0].mebibytes) for timings in zip(*repeats, strict=True)]


def _time_job(job: Job, timer: PassTimer) -> Timing:
    torch.manual_seed(0)
    timer.seconds, start_time = 0.0, time.process_time()
    result = job.run()
    seconds, model_seconds = time.process_time() - start_time, timer.seconds
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Timing(seconds, mebibytes, model_seconds, job.describe(result))


def time_in_shell(command: list[str], directory: str) -> Timing:
    # GNU time, because a child's ru_maxrss starts from the size of this process.
    command = ["/usr/bin/time", "-f", "%U %S %M", *command]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
    # Status 3 is a finished run that is not reliable.
    if process.returncode not in (0, 3):
        raise RuntimeError(process.stderr.decode())
    user_seconds, system_seconds, kibibytes = map(float, process.stderr.split()[-3:])
    return Timing(user_seconds + system_seconds, kibibytes / 1024)
