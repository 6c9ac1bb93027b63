"""Execution of one task per patient, in-process or on Dask, with failures isolated."""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from twin.cohort.types import CohortPatient, Problem
from twin.core.errors import InputError, TwinError

if TYPE_CHECKING:
    from distributed import Client, Future


MEMORY_PER_WORKER_BYTES = 3 * 2**30
WORKER_TIMEOUT_SECONDS = 60
_CONNECT_TIMEOUT_SECONDS = 15
_POLL_INTERVAL_SECONDS = 2


@dataclass(frozen=True)
class Workers:
    """Where per-patient tasks run.

    Attributes:
        count: The number of local processes. Default: one per core, limited by memory.
        scheduler: The address of an existing Dask scheduler. It excludes `count`.
    """

    count: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None and self.scheduler:
            raise InputError(
                "Give --workers for a local cluster or --scheduler for another, not both."
            )

    def map_patients[R](
        self, task: Callable[[CohortPatient], R], patients: Sequence[CohortPatient]
    ) -> Iterator[tuple[CohortPatient, R | Problem]]:
        """Yield each patient with the result of `task`, or a `Problem`, in completion order.

        Raises:
            InputError: If the connection to `scheduler` fails.
        """
        worker_count = min(self.count or _get_default_worker_count(), len(patients))
        if not patients or (worker_count == 1 and not self.scheduler):
            yield from ((patient, _run_catching_errors(task, patient)) for patient in patients)
            return
        # A worker that is killed cannot delete its temporary scans, so this process does.
        with (
            tempfile.TemporaryDirectory(prefix="twin-") as scratch_directory,
            self._open_client(worker_count) as client,
        ):
            worker_task = (
                task
                if self.scheduler
                else partial(_run_with_temp_directory, scratch_directory, task)
            )
            yield from _run_on_cluster(client, worker_task, patients)

    @contextmanager
    def _open_client(self, worker_count: int) -> Iterator[Client]:
        import dask
        from distributed import Client, LocalCluster

        with ExitStack() as stack:
            if self.scheduler:
                try:
                    client = Client(self.scheduler, timeout=_CONNECT_TIMEOUT_SECONDS)
                except (OSError, ValueError) as error:
                    raise InputError(
                        f"No Dask scheduler answers at {self.scheduler}. Check the address."
                    ) from error
            else:
                # Disable retries: a task that crashed one worker would crash the next.
                stack.enter_context(dask.config.set({"distributed.scheduler.allowed-failures": 0}))
                stack.enter_context(_preserve_environment())
                cluster = LocalCluster(
                    n_workers=worker_count,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    # Without TLS keys, any local user could run code as this user.
                    security=True,
                    # With no address, Dask would still bind port 8787, and warn if it is in use.
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    memory_limit=0,
                    silence_logs=logging.CRITICAL,
                )
                client = Client(stack.enter_context(cluster))
            yield stack.enter_context(client)


@contextmanager
def _preserve_environment() -> Iterator[None]:
    """Restore `os.environ` on exit, because Dask sets its workers' thread limits there."""
    original_environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_environment.keys():
            del os.environ[name]
        os.environ.update(original_environment)


def _get_default_worker_count() -> int:
    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    return max(min(CPU_COUNT, MEMORY_LIMIT // MEMORY_PER_WORKER_BYTES), 1)


def _run_on_cluster[R](
    client: Client, task: Callable[[CohortPatient], R], patients: Sequence[CohortPatient]
) -> Iterator[tuple[CohortPatient, R | Problem]]:
    """Submit tasks only to idle threads, because Dask fails all tasks of a worker that dies."""
    pending = list(reversed(patients))
    running: dict[Future, tuple[CohortPatient, str]] = {}
    while pending or running:
        try:
            if not client.nthreads():
                client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
            idle_threads = Counter(client.nthreads()) - Counter(
                worker for _, worker in running.values()
            )
            for worker in islice(idle_threads.elements(), len(pending)):
                future = client.submit(
                    _run_catching_errors,
                    task,
                    pending[-1],
                    pure=False,
                    workers=worker,
                    allow_other_workers=True,
                )
                running[future] = pending.pop(), worker
            completed = _wait_for_completed(list(running))
        except Exception:  # Dask has no single exception type for a lost cluster.
            break
        for future in completed:
            patient, _ = running.pop(future)
            try:
                # Without a timeout, a result lost with the last worker would block forever.
                yield patient, future.result(timeout=WORKER_TIMEOUT_SECONDS)
            except Exception as error:
                cause = f"its worker died or could not run it ({type(error).__name__})"
                yield patient, _make_failure(patient, "worker-lost", cause)
    for patient in (*(patient for patient, _ in running.values()), *pending):
        yield (
            patient,
            _make_failure(
                patient, "worker-lost", "the scheduler or its last worker is unreachable"
            ),
        )


def _wait_for_completed(futures: list[Future]) -> set[Future]:
    """Return the completed futures. The timeout lets the caller refresh its list of workers."""
    from distributed import wait

    try:
        return wait(futures, timeout=_POLL_INTERVAL_SECONDS, return_when="FIRST_COMPLETED").done
    except TimeoutError:
        return set()


def _run_with_temp_directory[R](
    scratch_directory: str, task: Callable[[CohortPatient], R], patient: CohortPatient
) -> R:
    tempfile.tempdir = scratch_directory
    return task(patient)


def _run_catching_errors[R](
    task: Callable[[CohortPatient], R], patient: CohortPatient
) -> R | Problem:
    try:
        with _limit_to_one_thread():
            return task(patient)
    except TwinError as error:
        return _make_failure(patient, "failed", str(error).rstrip("."))
    except Exception as error:  # A bug in a plug-in or here must not stop the other patients.
        return _make_failure(patient, "failed", repr(error))


@contextmanager
def _limit_to_one_thread() -> Iterator[None]:
    """Use one torch and one ITK thread, so that sums do not depend on the worker count.

    Parallelism is across patients instead.
    """
    import SimpleITK
    import torch

    itk = SimpleITK.ProcessObject
    previous_counts = torch.get_num_threads(), itk.GetGlobalDefaultNumberOfThreads()
    torch.set_num_threads(1)
    itk.SetGlobalDefaultNumberOfThreads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_counts[0])
        itk.SetGlobalDefaultNumberOfThreads(previous_counts[1])


def _make_failure(patient: CohortPatient, reason: str, cause: str) -> Problem:
    return Problem(patient.id, None, reason, f"{patient.id} failed: {cause}.")
