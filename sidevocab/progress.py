"""Progress reports for long work, on standard error."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def announce(label: str, *, show: bool) -> None:
    """Print the name of a step that has no measurable progress, if `show` is set."""
    Console(stderr=True, quiet=not show).print(label, highlight=False)


@contextmanager
def track(label: str, total: int, *, show: bool, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show progress and time left: as a bar in a terminal, or in a log as a line for each quarter.

    Args:
        label: The name of the step.
        total: The amount of work, in any unit.
        show: If False, nothing is printed.
        done: The amount that was done before, when work is resumed.

    Yields:
        A function to call with each further amount that is done.
    """
    console = Console(stderr=True, quiet=not show)
    in_log = not console.is_terminal
    remaining = TimeRemainingColumn(compact=True, elapsed_when_finished=True)
    columns = TextColumn(f"{label:<33}"), BarColumn(), TaskProgressColumn(), remaining
    # By default the speed is that of the last 30 seconds, in which a large batch may not finish.
    is_hidden, period = in_log or not show, math.inf
    with Progress(
        *columns, console=console, disable=is_hidden, speed_estimate_period=period
    ) as bar:
        task_id = bar.add_task(label, total=total, completed=done)
        task = bar.tasks[0]

        def advance(amount: int) -> None:
            quarters_before = task.percentage // 25
            bar.advance(task_id, amount)
            if in_log and task.percentage // 25 > quarters_before and task.time_remaining:
                minutes, seconds = divmod(int(task.time_remaining), 60)
                console.print(f"  {task.percentage:.0f}%, {minutes}:{seconds:02} left")

        announce(label, show=show and in_log)
        yield advance
