"""`pipestages plan --measure`: a few real steps, and their trace."""

import json
import time
from typing import Any, Dict, List, Sequence, Tuple

from pipestages.base.filesystem.files import atomic_write
from pipestages.base.filesystem.paths import AnyPath
from pipestages.planner.costs.timeline import Span, Timeline
from pipestages.planner.picture import Step
from pipestages.run.model import Mode, Model
from pipestages.run.runner import Runner, data_faults_explained, fresh_graph
from pipestages.run.saved_plan import TRIAL_RATE
from pipestages.tfcompat import tf

_WARM_STEPS, _TIMED_STEPS = 2, 5


def measure_steps(model: Model, drawn: int) -> Tuple[List[float], Step]:
    """The seconds of some steps, and a traced step of `drawn` micro-batches. Tracing is slower, so it is not timed."""
    with fresh_graph(model.config), data_faults_explained():
        runner = Runner(model, Mode.TRAIN)
        with _started(model, runner) as session:
            seconds = []
            for _ in range(_TIMED_STEPS):
                start = time.perf_counter()
                runner.call(session, TRIAL_RATE)
                seconds.append(time.perf_counter() - start)
            if runner.micro_batches_per_step == drawn:
                return seconds, _traced(session, runner, drawn)
    with fresh_graph(model.config), data_faults_explained():
        runner = Runner(model, Mode.TRAIN)
        runner.options.update(gradient_accumulation_count=drawn, replicas=1, batch_serialization_iterations=1)
        runner.options["merge_weight_gradients"] = 1  # it need not divide this count
        with _started(model, runner) as session:
            return seconds, _traced(session, runner, drawn)


def write_trace(path: AnyPath, step: Step, devices: Sequence[int]) -> None:
    """Writes Chrome's trace format, which Perfetto opens. Each device is a thread, and so a row."""

    def event(name: str, device: int, span: Span, **details: Any) -> Dict[str, Any]:
        start, end = (1e6 * moment for moment in span)
        return {"name": name, "ph": "X", "pid": 1, "tid": device + 1, "ts": start, "dur": end - start, "args": details}

    events: List[Dict[str, Any]] = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": "pipeline"}}]
    for device in sorted(set(devices)):
        events.append(
            {"name": "thread_name", "ph": "M", "pid": 1, "tid": device + 1, "args": {"name": f"device {device}"}}
        )
        events.append(event("update", device, step.update))
    for (stage, kind, micro_batch), span in sorted(step.spans.items(), key=lambda item: item[1]):
        events.append(event(f"stage {stage} {kind.value}", devices[stage], span, micro_batch=micro_batch))
    with atomic_write(path) as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)


def _started(model: Model, runner: Runner) -> tf.Session:
    runner.build(model.train_data(0))
    session = runner.open()
    for _ in range(_WARM_STEPS):
        runner.call(session, TRIAL_RATE)
    return session


def _traced(session: tf.Session, runner: Runner, micro_batches: int) -> Step:
    timeline = Timeline(session, runner.outputs, {runner.learning_rate: TRIAL_RATE}, micro_batches)
    return Step(timeline.actions(), timeline.end)
