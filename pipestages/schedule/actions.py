"""Actions, and the schedule that lists them."""

import enum
import re
from dataclasses import dataclass
from typing import Dict, Iterator, List, NamedTuple, Tuple


class Kind(str, enum.Enum):
    """The kinds of action.

    Attributes:
        F: the forward pass.
        B: the gradient of the stage's inputs, which the stage before it waits for.
        W: the gradient of the stage's weights.
        BW: both gradients, as one action.
    """

    F = "F"  # forward
    B = "B"  # input gradient
    W = "W"  # weight gradient
    BW = "BW"  # both, as one action


class Action(NamedTuple):
    """One stage's work on one micro-batch. Its text form is stage, kind, micro-batch: `2BW5`.

    Attributes:
        stage: the stage, counted from 0.
        kind: the pass.
        micro_batch: the micro-batch within the step, counted from 0.
    """

    stage: int
    kind: Kind
    micro_batch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind.value}{self.micro_batch}"

    @staticmethod
    def parse(text: str) -> "Action":
        """Read an action from its text form.

        Args:
            text: such as "2BW5", in any letter case.
        """
        match = re.fullmatch(r"(\d+)(F|BW|B|W)(\d+)", text.strip().upper())
        if not match:
            raise ValueError(f"{text!r} is not an action. Write stage, kind (F, B, W or BW), micro-batch: 2BW5.")
        return Action(int(match.group(1)), Kind(match.group(2)), int(match.group(3)))

    def parts(self) -> List["Action"]:
        """This action with BW spelt out as B, then W."""
        return [self._replace(kind=Kind.B), self._replace(kind=Kind.W)] if self.kind is Kind.BW else [self]


@dataclass(frozen=True)
class Schedule:
    """The order of one step's actions on each device. `pipeline()` takes one as its `pipeline_schedule`.

    Attributes:
        devices: for each device, its actions in the order in which it runs them.

    Example:
        >>> from pipestages.schedule import Schedule
        >>> schedule = Schedule.parse('''0F0 0F1 0BW0 0BW1
        ...                              1F0 1BW0 1F1 1BW1''')
        >>> schedule.count, schedule.stage_devices
        (2, {0: 0, 1: 1})
    """

    devices: Tuple[Tuple[Action, ...], ...]

    def __str__(self) -> str:
        return "\n".join(" ".join(map(str, actions)) or "-" for actions in self.devices)

    @staticmethod
    def parse(text: str) -> "Schedule":
        """Read a schedule from the text that `str()` gives.

        Args:
            text: a line for each device, with spaces or commas between actions, or "-" for a device with none.
        """
        lines = [line.replace(",", " ").split() for line in text.splitlines()]
        return Schedule(tuple(tuple(Action.parse(word) for word in words if word != "-") for words in lines if words))

    def actions(self) -> Iterator[Action]:
        """All actions, device by device."""
        return (action for actions in self.devices for action in actions)

    @property
    def stage_devices(self) -> Dict[int, int]:
        """The device of each stage."""
        return {action.stage: device for device, actions in enumerate(self.devices) for action in actions}

    @property
    def count(self) -> int:
        """The number of micro-batches."""
        return 1 + max((action.micro_batch for action in self.actions()), default=-1)

    @property
    def trains(self) -> bool:
        """Whether there is a backward pass."""
        return any(action.kind is not Kind.F for action in self.actions())
