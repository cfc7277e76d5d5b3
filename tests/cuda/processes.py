"""CUDA's allocator keeps its state for good, so each measurement needs a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(function, *args).result()
