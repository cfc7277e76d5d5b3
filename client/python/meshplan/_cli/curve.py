"""Finds a series of plans: over budgets for `--curve`, and over lengths for `--lengths`."""

from collections.abc import Callable, Iterable

from meshplan._errors import Infeasible
from meshplan._formats.plan import Plan
from meshplan.v1 import plan_pb2


def plan_curve(search: Callable[..., Plan], fastest: Plan, points: int) -> list[Plan]:
    """Plans for budgets in equal ratios, from the smallest up to the peak of `fastest`.

    `search` is `Client.plan` with all arguments but the budget. Each plan is larger and faster
    than the one before, so there may be fewer than `points`.
    """
    try:
        least = search(memory_budget=1).peak_bytes
    except Infeasible as error:
        least = error.min_memory_budget
    ratio = fastest.peak_bytes / least
    budgets = {round(least * ratio ** (point / (points - 1))) for point in range(points - 1)}
    plans = [fastest, *(search(memory_budget=budget) for budget in sorted(budgets))]
    curve: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: (plan.peak_bytes, plan.step_seconds)):
        if not curve or plan.step_seconds < curve[-1].step_seconds:
            curve.append(plan)
    return curve


def plan_lengths(
    search: Callable[..., Plan], lengths: Iterable[int]
) -> dict[int, plan_pb2.Plan | int]:
    """For each length the best plan, or if none fits the smallest budget that would."""
    found: dict[int, plan_pb2.Plan | int] = {}
    for length in lengths:
        try:
            found[length] = search(seq=length).proto
        except Infeasible as error:
            found[length] = error.min_memory_budget
    return found
