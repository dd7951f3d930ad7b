"""Running a dataset in worker processes."""

import multiprocessing
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from mm_datamodule.errors import UserError
from mm_datamodule.index.workers import prepare_worker, unchanged
from mm_datamodule.run.split import OpenSplit

T = TypeVar("T")

SHARED_MEMORY = Path("/dev/shm")
_AMPLE_BYTES = 2**30  # for one worker
# Schedulers announce pre-emption with one of these, to every process of the job. Only Linux tells who sent a signal.
_STOP_SIGNALS = (
    {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP} if hasattr(signal, "sigtimedwait") else set()
)


class _Workers(DataLoader[Any]):
    """A DataLoader whose workers survive a scheduler's stop signal, so that the run can finish its step."""

    def __iter__(self) -> Any:
        # A new worker inherits the blocked signals, which covers its start. A fork server would keep them for ever.
        if not (self.num_workers and _STOP_SIGNALS) or multiprocessing.get_start_method() == "forkserver":
            return super().__iter__()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(worker: int) -> None:
    prepare_worker(worker)
    if _STOP_SIGNALS and (parent := multiprocessing.parent_process()):
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: BaseProcess) -> None:
    """End this worker when the training process sends it SIGTERM, which is how it ends workers, or has died.

    If that process is killed, torch's worker waits for ever to hand over a batch that is larger than its pipe.
    """
    started_by = os.getppid()  # is_alive alone misses the death while a process that the parent forked lives on
    while parent.is_alive() and os.getppid() == started_by:
        received = signal.sigtimedwait(_STOP_SIGNALS, 1)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == parent.pid:
            break
    os._exit(0)


def in_workers(dataset: Any, split: OpenSplit, seed: int, **options: Any) -> DataLoader[Any]:
    device = split.ranks.device
    return _Workers(
        dataset,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=split.workers,
        worker_init_fn=_start_worker,
        pin_memory=device is not None and device.type == "cuda",
        generator=torch.Generator().manual_seed(seed),  # its own, so that loading leaves the model's draws alone
        **options,
    )


def raise_sent_errors(results: Iterable[T | UserError]) -> Iterator[T]:
    """Raise the errors that workers send as results. One that they raised would reach the user inside a traceback."""
    for result in results:
        if isinstance(result, UserError):
            raise result
        yield result


def warn_if_shared_memory_is_small(workers_on_node: int, micro_batch_bytes: Callable[[], int]) -> None:
    if not workers_on_node or not SHARED_MEMORY.is_dir():
        return
    free = shutil.disk_usage(SHARED_MEMORY).free
    if free >= workers_on_node * _AMPLE_BYTES:  # no need to load a sample to estimate the size
        return
    needed = 3 * workers_on_node * micro_batch_bytes()  # each worker runs two micro-batches ahead of the one in use
    if needed > free:
        warnings.warn(
            f"{SHARED_MEMORY} has {free / 2**20:,.0f} MB free, and {workers_on_node} workers may need "
            f"{needed / 2**20:,.0f} MB: they would die with a bus error. Enlarge it (Docker: --shm-size or "
            "--ipc=host; Kubernetes: an emptyDir with medium Memory), or lower num_workers.",
            stacklevel=1,
        )
