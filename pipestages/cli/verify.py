"""`pipestages verify`: does a pipelined step leave the state that a plain loop leaves?

Both sides take each step from the same values, so rounding does not build up from step to step. A difference is
measured against the variable's update, not its value: a small learning rate then hides nothing.
"""

import functools
import logging
from dataclasses import dataclass
from typing import Callable, Dict, Iterator, List, Mapping, Optional, Sequence

import numpy as np

from pipestages import tfcompat
from pipestages.base.failures import RunFailed
from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.text import shorten, table
from pipestages.cli.plain_loop import PlainLoop
from pipestages.errors import UserError
from pipestages.run.model import Arrays, Mode, Model
from pipestages.run.reports import describe
from pipestages.run.runner import Runner, data_faults_explained, fresh_graph
from pipestages.run.saved_plan import ensure_plan
from pipestages.run.storage import folder
from pipestages.run.storage.saving import non_finite
from pipestages.run.weights import read_variables, variables_by_name
from pipestages.tfcompat import tf

# See _rounding_effects.
_NUDGE = 5e-7
_NUDGE_TRIALS = 8
_NUDGE_MARGIN = 4.0

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """One variable after one step. The three sizes are Euclidean norms."""

    variable: str
    step: int
    update: float
    difference: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.allowed

    @property
    def share(self) -> float:
        """How much of the allowance is used."""
        return self.difference / self.allowed if self.allowed else float("inf") if self.difference else 0.0


def verify(model: Model, steps: int, tolerance: float, output: Optional[AnyPath] = None) -> None:
    """Raises RunFailed if any variable differs. With an `output` folder, also writes verify.json."""
    model = _without_randomness(model)
    ensure_plan(model, output)
    rates = _learning_rates(model, steps)
    with tfcompat.whole_float32():  # or a GPU's rounding would hide all but gross faults
        states = _pipelined_states(model, rates)
        comparisons = list(_compare_with_plain_loop(model, states, rates, tolerance))
    worst = {c.variable: c for c in sorted(comparisons, key=lambda c: (not c.agrees, c.share))}
    rows = [
        (
            c.variable,
            c.step,
            f"{c.update:.2e}",
            f"{c.difference:.2e}",
            f"{c.allowed:.2e}",
            "ok" if c.agrees else "DIFFERS",
        )
        for _, c in sorted(worst.items())
    ]
    _logger.info("%s", table(("variable", "worst step", "update", "difference", "allowed", ""), rows))
    differing = sorted(name for name, comparison in worst.items() if not comparison.agrees)
    if output is not None:
        with folder.locked(output):
            content = {"steps": steps, "differing": differing, "comparisons": [vars(c) for c in comparisons]}
            folder.write_json(output / "verify.json", content)
    if differing:
        raise RunFailed(
            f"{len(differing)} of {len(worst)} variables differ from the plain loop's: {shorten(differing, 4)}."
        )
    _logger.info("All %d variables agree with the plain loop's after each of %d steps.", len(worst), steps)


def _without_randomness(model: Model) -> Model:
    changed = {name: value for name, value in model.verify_settings.items() if model.config[name] != value}
    if not changed:
        return model
    _logger.info("Verifying with %s.", ", ".join(f"{name}={value}" for name, value in changed.items()))
    return type(model)(model.config.replace(**changed))


def _learning_rates(model: Model, steps: int) -> List[float]:
    """A ramp to the schedule's peak. The first rates of a warm-up may be too small to move a weight at all."""
    total = model.train_steps()
    peak = max(float(model.learning_rate(step)) for step in range(0, total, max(1, total // 1000)))
    return [peak * (step + 1) / steps for step in range(steps)]


def _pipelined_states(model: Model, rates: Sequence[float]) -> List[Arrays]:
    """Every variable before the first step and after each."""
    with fresh_graph(model.config):
        runner = Runner(model, Mode.TRAIN)
        runner.build(model.train_data(0))
        _logger.info("%s", describe(runner))
        with runner.open() as session:
            states = [read_variables(session, variables_by_name())]
            for rate in rates:
                runner.call(session, rate)
                states.append(read_variables(session, variables_by_name()))
        trainable = [variable.op.name for variable in tf.trainable_variables()]
    if non_finite(states[-1]):
        raise RunFailed(
            f"Training diverged: there are values that are not finite in {shorten(non_finite(states[-1]), 4)}."
        )
    if all(np.array_equal(states[0][name], states[-1][name]) for name in trainable):
        raise UserError("No weight changed, so there is nothing to compare. Raise the learning rate or --steps.")
    return states


def _compare_with_plain_loop(
    model: Model, states: Sequence[Arrays], rates: Sequence[float], tolerance: float
) -> Iterator[Comparison]:
    with fresh_graph(model.config):
        runner = Runner(model, Mode.TRAIN)
        data = tf.data.make_initializable_iterator(model.train_data(0))
        next_micro_batch = data.get_next()
        loop = PlainLoop(runner, next_micro_batch)
        unmatched = sorted(set(variables_by_name()) ^ set(states[0]))
        if unmatched:
            raise RunFailed(f"Only one of the pipeline and the plain loop has the variables {shorten(unmatched)}.")
        # A float32's last digits vanish when autocast rounds it.
        nudge = max(_NUDGE, runner.options["precision"].epsilon / 8)
        nudges = {variable.op.name: nudge for variable in tf.trainable_variables()}
        with tf.Session() as session, data_faults_explained():
            session.run([data.initializer, tf.local_variables_initializer(), tf.tables_initializer()])
            for step, rate in enumerate(rates, 1):
                micro_batches = [session.run(next_micro_batch) for _ in range(runner.micro_batches_per_step)]
                take_step = functools.partial(loop.step, session, micro_batches=micro_batches, learning_rate=rate)
                yield from _compare_step(step, states[step - 1], states[step], take_step, nudges, tolerance)


def _compare_step(
    step: int,
    before: Arrays,
    pipelined: Arrays,
    take_step: Callable[[Arrays], Arrays],
    nudges: Mapping[str, float],
    tolerance: float,
) -> List[Comparison]:
    plain = take_step(before)
    update = {name: _norm(_minus(plain[name], before[name])) for name in plain}
    difference = {name: _norm(_minus(plain[name], pipelined[name])) for name in plain}
    floor = {name: tolerance * update[name] + _last_place(plain[name]) for name in plain}
    allowed = dict(floor)
    effects = _rounding_effects(before, plain, take_step, nudges)
    for _ in range(_NUDGE_TRIALS):
        if all(difference[name] <= allowed[name] for name in plain):
            break
        for name, effect in next(effects).items():
            allowed[name] = max(allowed[name], floor[name] + _NUDGE_MARGIN * effect)
    return [Comparison(name, step, update[name], difference[name], allowed[name]) for name in plain]


def _rounding_effects(
    before: Arrays, plain: Arrays, take_step: Callable[[Arrays], Arrays], nudges: Mapping[str, float]
) -> Iterator[Dict[str, float]]:
    """How far each update of the plain loop itself moves when the weights are nudged in their last digits.

    Other kernels round differently, and some updates magnify that: a ReLU at the edge of zero switches, or Adam scales
    up a gradient that is nothing but rounding. No fixed tolerance lets these by and still catches small faults.
    """
    random = np.random.RandomState(0)
    while True:
        nudged = dict(before)
        for name, nudge in nudges.items():
            factors = 1 + nudge * random.standard_normal(np.shape(before[name]))
            nudged[name] = np.asarray(before[name] * factors, before[name].dtype)
        after = take_step(nudged)
        yield {name: _norm(_minus(after[name], nudged[name]) - _minus(plain[name], before[name])) for name in plain}


def _last_place(values: np.ndarray) -> float:
    """The size of an error of one unit in the last place of every entry. Integers must be equal."""
    return float(np.finfo(values.dtype).eps) * _norm(values) if values.dtype.kind == "f" else 0.0


def _minus(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.asarray(left, np.float64) - np.asarray(right, np.float64)


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(values, np.float64).ravel()))
