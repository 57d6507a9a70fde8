"""The best plan among those that the back end can run well."""

import dataclasses
from typing import Optional

from pipestages import cluster
from pipestages.base.values import whole_number
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.errors import UserError
from pipestages.planner.costs.connections import measure_connection
from pipestages.planner.costs.profiler import can_measure
from pipestages.planner.search.best_plan import find_plan
from pipestages.planner.search.plans import Limits, Plan, Profile, predict
from pipestages.schedule import PipelineSchedule

# Where devices are threads of one process, an idle one takes on the others' ops. A smaller bubble then gains nothing,
# so ZeroBubble only adds actions, while Grouped leaves most for an idle thread to do.
_FOR_SHARED_CORES = (PipelineSchedule.Grouped, PipelineSchedule.Interleaved, PipelineSchedule.Sequential)


def limits_for(devices: int, memory: Optional[float], schedule: object, recompute: Optional[bool]) -> Limits:
    """The `Limits` of a search on this back end. None leaves the schedule, or the recomputation, to the search."""
    if recompute not in (None, True, False):
        raise UserError(f"recompute must be True, False or None here, since the stages are not known yet: {recompute}.")
    limits = Limits(whole_number("devices", devices, 1), memory, recompute=recompute)
    if schedule is not None:
        return dataclasses.replace(limits, schedules=(PipelineSchedule.parse(schedule),))
    shares_cores = can_measure() and cluster.current() is None
    return dataclasses.replace(limits, schedules=_FOR_SHARED_CORES) if shares_cores else limits


def choose_plan(profile: Profile, count: int, limits: Limits) -> Plan:
    """`find_plan`, among the plans that the back end can run. On a cluster, it first measures the connections."""
    if choose_backend() != GRAPHCORE:
        joined = cluster.current()
        if joined and min(len(joined.workers), limits.devices) > 1 and profile.connection is None:
            profile = dataclasses.replace(profile, connection=measure_connection(joined, limits.devices))
        return find_plan(profile, count, limits)
    plans, choices = [], [False, True] if limits.recompute is None else [limits.recompute]
    for recompute in choices:  # IPUs recompute all stages or none
        try:
            plan = find_plan(profile, count, dataclasses.replace(limits, for_ipus=True, recompute=recompute))
            plans.append(dataclasses.replace(plan, recompute=(recompute,) * len(plan.stages)))
        except UserError:
            if recompute == choices[-1] and not plans:
                raise
    return min(plans, key=lambda plan: predict(profile, plan, count).step_time)
