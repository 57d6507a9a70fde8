"""The settings that a saved run keeps, where a new run of the same config would get others."""

from typing import Any, Dict, Mapping

from pipestages.run import Config
from resnet.settings import family_defaults


def kept_network(config: Config, saved: Mapping[str, Any]) -> Dict[str, Any]:
    """The shortcuts that the saved weights are for. A run that does not name them is from before they projected."""
    if config["bottleneck_shortcut"] is None or "bottleneck_shortcut" in config.given:
        return {}
    return {"bottleneck_shortcut": saved.get("bottleneck_shortcut") or "padding"}


def kept_timing(config: Config, saved: Mapping[str, Any]) -> Dict[str, Any]:
    """When the rate is read. A run that does not say read it at the start of each call."""
    if "steps_per_rate" in config.given:
        return {}
    at_start = 1 if saved.get("device_iterations") == 1 else 0  # A call of one step has no other middle.
    return {"steps_per_rate": saved.get("steps_per_rate", at_start)}


def kept_decays(config: Config, asked: Config, saved: Mapping[str, Any]) -> Dict[str, Any]:
    """LARS once had the family's `weight_decay` and no decay of its own. `asked` is `config` before its defaults."""
    if not config["optimiser"] == saved.get("optimiser") == "LARS":
        return {}
    earlier = {}
    if asked["weight_decay"] is None:
        earlier["weight_decay"] = family_defaults(config["model_family"], "SGD")["weight_decay"]
    if not asked["lars_weight_decay"]:
        earlier["lars_weight_decay"] = 0.0
    return {name: value for name, value in earlier.items() if saved.get(name) == value}
