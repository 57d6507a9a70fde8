"""The one mapping from a config to `pipeline()`, for the command line and for scripts alike."""

from typing import TYPE_CHECKING, Any, Dict

import pipestages as ps
from pipestages.base.notices import report_once
from pipestages.config.checked import Config
from pipestages.config.keys import Role, is_auto
from pipestages.core.backends import GRAPHCORE, choose_backend
from pipestages.errors import UserError

if TYPE_CHECKING:
    from pipestages.tfcompat import tf


def pipeline_keywords(config: Config, training: bool) -> Dict[str, Any]:
    """The keywords of `pipeline()` that the common keys set. A new key for such a keyword gets a line here."""
    return {
        "gradient_accumulation_count": config["gradient_accumulation_count"],
        "replicas": config["replicas"],
        "pipeline_schedule": config["pipeline_schedule"],
        "recompute": training and config["enable_recomputation"],
        "merge_weight_gradients": config["merge_weight_gradients"] if training else 1,
        "precision": ps.PrecisionPolicy.parse(config["precision_policy"]),
        "kernels": config["kernels"],
    }


def prepare_backend(config: Config) -> None:
    """Hands the keys for IPUs to the Graphcore back end, or says once that they do nothing here."""
    settings = {name: config[name] for name in config.names(Role.IPU) if config[name] is not None}
    given = sorted(config.given.intersection(settings))
    if choose_backend() == GRAPHCORE:
        from pipestages import graphcore

        graphcore.use_settings(settings)
    elif given:
        report_once(f"These keys are for IPUs and have no effect on this back end: {', '.join(given)}.")


def refuse_planning(config: Config) -> None:
    """The planner needs the model's data and a graph of its own, which a script does not hand over."""
    if is_auto(config):
        raise UserError("Only the commands plan for pipeline_splits: auto. Name the cuts, or use compose.auto_plan.")


def build_for_script(config: Config, **keywords: Any) -> "tf.Operation":
    """The pipeline of a script's `opts`. `keywords` has the rest: the model's stages and optimizer, and the feeds."""
    from pipestages.tfcompat import tf

    refuse_planning(config)
    if "seed" in config.given:
        tf.set_random_seed(config["seed"])
    prepare_backend(config)
    return ps.pipeline(**{**pipeline_keywords(config, "optimizer_function" in keywords), **keywords})
