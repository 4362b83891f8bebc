"""Fills a cache on threads, before the batches that need it."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from gpuload.cache.tiers import Tiers
from gpuload.core.stages import stage
from gpuload.primitives.structs import Array


def fill(tiers: Tiers, samples: Array, workers: int | None = None, thorough: bool = False) -> None:
    """Builds `samples` until the budgets are full.

    Unless `thorough`, it tries each only once, and stops where memory is full and the disk already has what follows.
    """
    options, has_disk = tiers.options, tiers.disk_cache is not None
    with tiers.filling:
        tiers.check_files(samples)
        samples = tiers.rows.distinct_owners(samples)
        wanted = samples[~tiers.holds(samples) & ((samples < options.capacity) | has_disk)]
        wanted = np.unique(wanted if thorough else wanted[~tiers.offered[wanted]])
        if len(wanted) and tiers.can_keep_more:
            has_choice = options.workers is None and not has_disk
            workers = 1 if has_choice and tiers.builder.decodes_in_python(wanted) else workers or tiers.workers
            with stage("fill"):
                _fill_on_threads(tiers, wanted, workers, thorough)
        tiers.offered[wanted] = True
        tiers.memory.copy_from_node()


def _fill_job(tiers: Tiers, samples: Array, is_patient: bool, thorough: bool) -> tuple[bool, list[int]]:
    """Returns whether the fill should go on, and the samples that someone else is building."""
    fetched = tiers.fetch(samples, is_patient)
    goes_on = fetched.all_kept or (tiers.is_storing and (thorough or fetched.has_built or bool(fetched.put_off)))
    return goes_on, fetched.put_off


def _fill_on_threads(tiers: Tiers, samples: Array, workers: int, thorough: bool) -> None:
    from tqdm import tqdm

    jobs = deque((job, False) for job in tiers.jobs(samples, workers))
    running: deque[tuple[int, Future[tuple[bool, list[int]]]]] = deque()
    pool = ThreadPoolExecutor(workers, thread_name_prefix="gpuload-fill")
    try:
        with tqdm(total=len(samples), desc="Caching", unit="sample", disable=not tiers.options.progress) as bar:
            while jobs or running:
                while jobs and len(running) < 2 * workers:
                    running.append((len(jobs[0][0]), pool.submit(_fill_job, tiers, *jobs.popleft(), thorough)))
                count, job = running.popleft()
                goes_on, put_off = job.result()
                if not goes_on:
                    jobs.clear()
                    running = deque(other for other in running if not other[1].cancel())
                elif put_off:
                    jobs.append((np.array(put_off), True))
                bar.update(count - len(put_off))
    finally:
        pool.shutdown(cancel_futures=True)
        tiers.flush()
        tiers.memory.rebalance()
        trim = tiers.device.trim_later()  # the working memory is the model's again
        if thorough:  # the user asked for this fill, so it does not hold up a training loop
            trim.result()
