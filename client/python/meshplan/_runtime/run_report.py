"""Times a job's first steady steps, and tells the server that made its plan how it did."""

import itertools
import logging
import statistics
import threading
import time

import torch

from meshplan._distributed import ranks

WARM_UP_STEPS, TIMED_STEPS = 3, 10


class RunReport:
    """It reads only the host's clock and the allocator's counter, so it never waits for a GPU.

    A step lasts from the end of the one before, which includes the optimizer. The median leaves out
    steps that an evaluation or a checkpoint has lengthened.
    """

    def __init__(self, run_id: str, device: torch.device) -> None:
        self._run_id, self._device = run_id, device
        self._plan_id = ""
        self._ends: list[float] = []

    def note_step(self, plan_id: str) -> None:
        """Every rank calls it after each step. A new plan is timed from the start."""
        if plan_id != self._plan_id:
            self._plan_id, self._ends = plan_id, []
        if len(self._ends) > WARM_UP_STEPS + TIMED_STEPS:
            return
        self._ends.append(time.perf_counter())
        if len(self._ends) <= WARM_UP_STEPS + TIMED_STEPS:
            return
        on_gpu = self._device.type == "cuda"
        peak = max(ranks.from_all(torch.cuda.max_memory_allocated(self._device) if on_gpu else 0))
        if ranks.rank() == 0:
            steady = self._ends[WARM_UP_STEPS:]
            seconds = statistics.median(b - a for a, b in itertools.pairwise(steady))
            threading.Thread(target=self._send, args=(plan_id, seconds, peak)).start()

    def _send(self, plan_id: str, seconds: float, peak: int) -> None:
        from meshplan._service.client import Client  # The other ranks need no gRPC.

        try:
            with Client() as client:
                client.report_run(
                    plan_id, self._run_id, step_seconds=seconds, peak_bytes=peak or None
                )
        except (OSError, RuntimeError, ValueError) as error:  # The job matters more.
            logging.getLogger("meshplan").warning("the run could not be reported: %s", error)
