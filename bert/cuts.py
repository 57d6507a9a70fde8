"""Where a config cuts the model: by `pipeline_stages`, by `layers_per_ipu`, or evenly."""

from typing import List, Tuple

from bert import layout
from pipestages.base.layers_per_device import even_cut, layer_counts
from pipestages.config.keys import is_auto
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.schedule import PipelineSchedule

Cuts = Tuple[layout.Stages, List[int]]


def stages_and_devices(config: Config, head: str) -> Cuts:
    """`head` is the token of the last layer. Under `pipeline_splits: auto` the planner later replaces the result."""
    if config["layers_per_ipu"] is not None:
        return _by_layers_per_ipu(config, head)
    stages, devices, depth = config["pipeline_stages"], config["device_mapping"], config["num_hidden_layers"]
    if stages is None:
        devices = devices or _implied_devices(config)
        if len(devices) > depth:
            raise UserError(
                f"{len(devices)} stages of an even cut need as many encoder layers, but num_hidden_layers is "
                f"{depth}. Use fewer devices, or give pipeline_stages."
            )
        stages = layout.stages_with(even_cut(depth, len(devices)), head)
    layout.check_layout(stages, devices, depth, head)
    devices = devices or list(range(len(stages)))
    if _binds_shards(config) and config["shards"] != len(set(devices)):
        raise UserError(
            f"shards is {config['shards']}, but pipeline_stages and device_mapping use {len(set(devices))}. "
            "Remove shards, or set those two to null for an even cut."
        )
    return stages, devices


def _binds_shards(config: Config) -> bool:
    """Left at its default, or given to the planner, `shards` is only an upper limit."""
    return "shards" in config.given and not is_auto(config)


def _implied_devices(config: Config) -> List[int]:
    """The device of each stage. The schedules over virtual stages get two on each device."""
    schedule, depth = PipelineSchedule.parse(config["pipeline_schedule"]), config["num_hidden_layers"]
    rounds = 2 if schedule.second_round([0]) and depth > 1 else 1
    first = range(config["shards"] if _binds_shards(config) else min(config["shards"], depth // rounds))
    return [*first, *schedule.second_round(first)][: rounds * len(first)]


def _by_layers_per_ipu(config: Config, head: str) -> Cuts:
    depth, counts = config["num_hidden_layers"], config["layers_per_ipu"]
    shards = config["shards"] if "shards" in config.given or list(counts) == [-1] else None
    by_device = enumerate(layout.stages_with(layer_counts(counts, depth, shards), head))
    stages = {device: tokens for device, tokens in by_device if tokens}
    implied = {"pipeline_stages": list(stages.values()), "device_mapping": list(stages), "pipeline_splits": None}
    for other, value in implied.items():
        if config[other] not in (None, value):
            raise UserError(f"layers_per_ipu and {other} put the layers in different places. Set one of them to null.")
    return list(stages.values()), list(stages)
