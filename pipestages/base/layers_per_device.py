"""How many of a model's repeated layers each device gets: `layers_per_ipu`, and the even cut."""

from typing import List, Optional, Sequence

from pipestages.base.values import whole_number
from pipestages.errors import UserError

_REST = -1
MOST_DEVICES = 4096


def even_cut(layers: int, parts: int) -> List[int]:
    """How many layers each part gets. Later parts get the odd ones, since they stash fewer micro-batches."""
    return [(layers + part) // parts for part in range(parts)]


def layer_devices(layers_per_ipu: Sequence[int], layers: int, ipus_per_replica: Optional[int] = None) -> List[int]:
    """The device of what precedes the layers (the first), of each layer, and of what follows them (the last)."""
    counts = layer_counts(layers_per_ipu, layers, ipus_per_replica)
    return [0, *(device for device, count in enumerate(counts) for _ in range(count)), len(counts) - 1]


def layer_counts(layers_per_ipu: Sequence[int], layers: int, ipus_per_replica: Optional[int] = None) -> List[int]:
    """Each device's number of layers. The entries that are -1 divide the remaining layers evenly."""
    counts = _checked(layers_per_ipu, ipus_per_replica)
    open_entries = counts.count(_REST)
    placed = sum(counts) + open_entries
    if placed > layers or (placed < layers and not open_entries):
        raise UserError(
            f"layers_per_ipu {counts} places {placed} layers, but the model has {layers}. "
            "Change the numbers; a -1 takes what the others leave."
        )
    rest = iter(even_cut(layers - placed, open_entries))
    return [next(rest) if count == _REST else count for count in counts]


def _checked(layers_per_ipu: Sequence[int], ipus_per_replica: Optional[int]) -> List[int]:
    if not isinstance(layers_per_ipu, (list, tuple)) or not layers_per_ipu:
        raise UserError(f"layers_per_ipu must be a list with a number for each device, not {layers_per_ipu!r}.")
    counts = [whole_number("An entry of layers_per_ipu", count, _REST) for count in layers_per_ipu]
    devices = (
        len(counts) if ipus_per_replica is None else whole_number("ipus_per_replica", ipus_per_replica, 1, MOST_DEVICES)
    )
    if counts == [_REST]:
        return counts * devices
    if len(counts) != devices:
        raise UserError(
            f"layers_per_ipu {counts} has {len(counts)} entries, but ipus_per_replica is {devices}. "
            "Give one for each device, or [-1] for an even cut."
        )
    return counts
