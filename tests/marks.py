"""Which cases run only under `./dev test --full`."""

import pytest


def mostly_full(names, *quick):
    """A case for each name. Those in `quick` always run."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]
