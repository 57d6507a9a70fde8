"""How an estimator runs: the stock settings, and those for its pipeline."""

import os
from typing import Any, NamedTuple, Optional

from estimators.stock import BaseRunConfig
from pipestages.base.filesystem.paths import as_path
from pipestages.base.values import whole_number
from pipestages.cluster import join_cluster
from pipestages.graphcore.config import summarise


class _Settings(NamedTuple):
    iterations_per_loop: int
    ipu_options: Any
    num_replicas: int
    num_shards: int
    ordinal: int
    prefetch_depth: Optional[int]


class IPURunConfig(_Settings):
    """The settings for an estimator's pipeline, which are part of its `RunConfig`.

    Args:
        iterations_per_loop: steps in one `Session.run`. Hooks fire, and the global step moves, once per run.
        ipu_options: an `IPUConfig`, or the options of an SDK before 2.1, which the estimator applies. Without one,
            the back end sets up the devices that the pipeline needs.
        num_replicas: copies of the pipeline.
        num_shards: devices in each replica, which on IPUs is a power of two. The pipeline must use more than half.
        ordinal: which of the TensorFlow devices in `ipu_options` to use.
        prefetch_depth: how many elements to have ready. None takes the default of `InfeedQueue`.
    """

    __slots__ = ()

    def __new__(
        cls,
        iterations_per_loop: int = 1,
        ipu_options: Any = None,
        num_replicas: int = 1,
        num_shards: int = 1,
        ordinal: int = 0,
        prefetch_depth: Optional[int] = None,
    ) -> "IPURunConfig":
        loop = whole_number("iterations_per_loop", iterations_per_loop, 1)
        replicas, shards = whole_number("num_replicas", num_replicas, 1), whole_number("num_shards", num_shards, 1)
        ordinal = whole_number("ordinal", ordinal, 0)
        _check_selection(ipu_options, replicas, shards, ordinal)
        return super().__new__(cls, loop, ipu_options, replicas, shards, ordinal, prefetch_depth)


class RunConfig(BaseRunConfig):
    """`tf.estimator.RunConfig` with an `IPURunConfig`.

    Args:
        ipu_run_config: the pipeline's settings. None is `IPURunConfig()`.
        master: the session's target. With None, this joins the cluster that TF_CONFIG or Slurm describes, if any.
        **kwargs: the stock settings: `model_dir`, `tf_random_seed`, `session_config`, `save_summary_steps`,
            `save_checkpoints_steps`, `save_checkpoints_secs`, `keep_checkpoint_max`, `keep_checkpoint_every_n_hours`
            and `log_step_count_steps`. Distribution strategies are refused.
    """

    def __init__(self, ipu_run_config: Optional[IPURunConfig] = None, master: Optional[str] = None, **kwargs: Any):
        if ipu_run_config is not None and not isinstance(ipu_run_config, IPURunConfig):
            raise TypeError(f"ipu_run_config must be an IPURunConfig, not {type(ipu_run_config).__name__}.")
        for name in ("train_distribute", "eval_distribute", "experimental_distribute", "device_fn"):
            if kwargs.pop(name, None) is not None:
                raise NotImplementedError(f"A pipeline places and replicates itself: use num_replicas, not {name}.")
        if kwargs.get("model_dir") is not None:
            kwargs["model_dir"] = checked_folder(kwargs["model_dir"])
        if not master:
            join_cluster()  # first, or the stock class would read TF_CONFIG as a model for each worker
        super().__init__(**kwargs)
        if getattr(self, "num_worker_replicas", 1) > 1 or getattr(self, "num_ps_replicas", 0):
            raise NotImplementedError(
                "With `master`, the workers in TF_CONFIG would each train a model of their own. Leave out one of them."
            )
        self._ipu_run_config = ipu_run_config or IPURunConfig()
        self._target = master or ""

    @property
    def ipu_run_config(self) -> IPURunConfig:
        """The pipeline's settings."""
        return self._ipu_run_config

    @property
    def master(self) -> str:
        """The session's target, or an empty string."""
        return self._target


def checked_folder(folder: Any) -> str:
    """A folder's name as text, as it was given. Refuses an unknown scheme."""
    as_path(folder)
    return os.fsdecode(folder)


def _check_selection(options: Any, replicas: int, shards: int, ordinal: int) -> None:
    """Compare the devices that `options` selects with those that the run needs."""
    counts = None if options is None else summarise(options).counts
    if counts is None:
        if options is None and ordinal:
            raise ValueError(f"ordinal is {ordinal}, but without ipu_options there is only one device.")
        return
    if not counts and replicas * shards > 1:
        raise ValueError(
            f"This configuration requires more than one device ({replicas} replicas of {shards} shards), but "
            "ipu_options selects none. Set its auto_select_ipus."
        )
    if ordinal >= max(len(counts), 1):
        raise ValueError(f"ordinal is {ordinal}, but ipu_options describes only {len(counts)} device(s).")
    if counts and counts[ordinal] not in (None, replicas * shards):
        raise ValueError(
            f"IPURunConfig is configured with {replicas * shards} devices ({replicas} replicas of {shards} shards), "
            f"but ipu_options is configured with {counts[ordinal]}."
        )
