"""Schedules as data: what each device does, in order. Nothing here imports TensorFlow."""

from pipestages.schedule.actions import Action, Kind, Schedule
from pipestages.schedule.plans import LayerCost, Plan, Profile, predict
from pipestages.schedule.rules import PipelineSchedule, build_schedule
from pipestages.schedule.search import Limits, find_plan
from pipestages.schedule.simulator import Costs, Simulation, simulate
from pipestages.schedule.validator import ScheduleError, validate

__all__ = [
    "Action",
    "Costs",
    "Kind",
    "LayerCost",
    "Limits",
    "PipelineSchedule",
    "Plan",
    "Profile",
    "Schedule",
    "ScheduleError",
    "Simulation",
    "build_schedule",
    "find_plan",
    "predict",
    "simulate",
    "validate",
]
