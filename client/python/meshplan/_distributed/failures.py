"""Makes an error on one rank an error on every rank, so that none waits for it forever.

There are two context managers. `agreeing` is for code without collectives, and ends with a vote
among the ranks. `communicating` is for code with collectives, and costs nothing unless that fails.
Every rank must enter the same ones in the same order.
"""

import contextlib
import datetime
import hashlib
import os
import pickle
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist

from meshplan._distributed.ranks import from_all, from_rank, has_peers, minimum, rank
from meshplan._errors import InvalidRequest
from meshplan._torch.distributed import PrefixStore, default_store, process_groups

# How long a rank that has failed between collectives waits for the others to fail too.
_GRACE_SECONDS = 5
_UNUSED_TAG = 2**30

UNKNOWN = object()  # As a claim, it is equal to any other.


@contextlib.contextmanager
def agreeing() -> Iterator[dict[str, object]]:
    """Surrounds code without collectives. If it fails anywhere, all raise the lowest rank's error.

    The ranks stay in step, so they can catch it and go on. The code may put values that must be
    equal on all ranks in the dictionary, each under the message for when it is not.
    """
    claims: dict[str, object] = {}
    if not has_peers():
        yield claims
        return
    try:
        yield claims
    except Exception as error:
        _vote(error, claims)
    else:
        _vote(None, claims)


@contextlib.contextmanager
def communicating() -> Iterator[None]:
    """Surrounds code with collectives, in which others may wait for a rank that has failed.

    Unless all fail, that rank closes its connections. The others then fail in turn, and raise its
    error in place of their own. It costs nothing until then.
    """
    try:
        yield
    except Exception as error:
        if not has_peers() or hasattr(error, "meshplan_rank"):
            raise
        _raise(_first_error(_pack(error)), error)


def _vote(error: Exception | None, claims: dict[str, object]) -> None:
    size = dist.get_world_size()
    texts = {key: None if value is UNKNOWN else repr(value) for key, value in claims.items()}
    digest = int.from_bytes(hashlib.blake2b(repr(texts).encode(), digest_size=7).digest())
    lowest, least, most = minimum([size if error is None else rank(), digest, -digest])
    if lowest < size:
        _raise(from_rank(lowest, b"" if error is None else _pack(error)), error)
    if least != -most:
        _compare(from_all(texts))


def _compare(texts: Sequence[Mapping[str, str | None]]) -> None:
    """Raises for the lowest rank with a claim that differs from the first known one, if any."""
    first: dict[str, str] = {}
    for origin, own in enumerate(texts):
        for key in {**texts[0], **own}:
            text = own.get(key)
            is_missing = key not in own or key not in texts[0]
            if is_missing or (text is not None and text != first.setdefault(key, text)):
                _raise(pickle.dumps((origin, InvalidRequest(key))), None)


def _first_error(own: bytes) -> bytes:
    """Meets the other ranks in the job's store, which needs none of them to be listening."""
    first = own
    with contextlib.suppress(RuntimeError):  # The store may have ended with the rank that had it.
        attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
        store = PrefixStore(f"meshplan {attempt}", default_store())
        store = PrefixStore(str(store.add(f"failures of rank {rank()}", 1)), store)
        first = store.compare_set("error", "", own)  # type: ignore[arg-type]
        store.add("failed", 1)

        def all_fail() -> bool:
            deadline = time.monotonic() + _GRACE_SECONDS
            while store.add("failed", 0) < dist.get_world_size():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
            return True

        if store.check(["disconnected"]) or not all_fail():
            store.set("disconnected", "")
            _disconnect()
            all_fail()  # A launcher kills the others as soon as one ends.
    return first


def _disconnect() -> None:
    """Gloo has no abort, but closes all connections of a group when a wait in it times out."""
    for group in process_groups():
        if "cpu:gloo" not in dist.get_backend_config(group):
            continue
        for peer in set(range(group.size())) - {group.rank()}:
            with contextlib.suppress(RuntimeError):
                never = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                never.wait(datetime.timedelta(milliseconds=1))


def _pack(error: Exception) -> bytes:
    with contextlib.suppress(Exception):
        packed = pickle.dumps((rank(), error))
        if str(pickle.loads(packed)[1]) == str(error):
            return packed
    return pickle.dumps((rank(), RuntimeError(str(error))))


def _raise(packed: bytes, own: Exception | None) -> NoReturn:
    origin, error = pickle.loads(packed)
    if origin == rank() and type(own) is type(error):
        error = own  # It has the traceback.
    elif origin == rank():
        error.__cause__ = own
    error.meshplan_rank = origin
    error.add_note(f"It arose on rank {origin}.")
    raise error from error.__cause__
