"""Schedules as data: what each device does, in order, and how long that takes. Nothing here imports TensorFlow.

Users also find the planner's search here, which works on such data alone. Its code is in `pipestages.planner`.
"""

from pipestages.base.exports import export_lazily
from pipestages.schedule.actions import Action, Kind, Schedule
from pipestages.schedule.rules import PipelineSchedule, build_schedule
from pipestages.schedule.simulator import Costs, Simulation, simulate
from pipestages.schedule.validator import ScheduleError, validate

__all__ = ["Action", "Costs", "Kind", "PipelineSchedule", "Schedule", "ScheduleError", "Simulation"]
__all__ += ["build_schedule", "simulate", "validate"]
__all__ += export_lazily(
    __name__,
    {
        "pipestages.planner.search.best_plan": "find_plan",
        "pipestages.planner.search.plans": "Connection LayerCost Limits Plan Profile predict",
    },
)
