"""Finds the plans that `--curve` shows, for budgets from the smallest that fits upwards."""

from collections.abc import Callable

from meshplan._errors import Infeasible
from meshplan._formats.plan import Plan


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
