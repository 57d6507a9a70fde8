"""The tasks that TF_CONFIG or Slurm describes, and which of them this process is."""

import json
import os
import re
import subprocess
import zlib
from dataclasses import dataclass
from typing import Any, Dict, Optional, Sequence, Tuple

from pipestages.base import values
from pipestages.errors import UserError, suggest

_JOBS = ("chief", "master", "worker")  # in the order of their tasks; "master" is the old name of "chief"
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})")
_EXAMPLE = '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclass(frozen=True)
class Task:
    job: str
    index: int
    host: str
    port: int

    @property
    def name(self) -> str:
        return f"/job:{self.job}/replica:0/task:{self.index}"

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def endpoint(self) -> Tuple[str, int]:
        """The address as sockets take it."""
        return self.host.strip("[]"), self.port

    def __str__(self) -> str:
        return f"{self.job} {self.index} (/job:{self.job}/task:{self.index} at {self.address})"


@dataclass(frozen=True)
class Layout:
    """A cluster's tasks, the chief first, and the one that this process is."""

    tasks: Tuple[Task, ...]
    own: Task


def is_described() -> bool:
    """Whether the environment may describe a cluster. It takes no TensorFlow to find that it does not."""
    text = os.environ.get("TF_CONFIG", "").strip()
    return text != "{}" if text else os.environ.get("SLURM_STEP_NUM_TASKS", "").strip() not in ("", "1")


def forget_description() -> None:
    """Keeps child processes, and `tf.estimator`, from taking this task's place in the cluster."""
    if is_described():
        os.environ["TF_CONFIG"] = "{}"


def local_description(ports: Sequence[int], index: int) -> str:
    """The TF_CONFIG of one worker in a cluster on this machine."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})


def read_layout() -> Optional[Layout]:
    """None if this process is alone. TF_CONFIG comes before Slurm."""
    if not is_described():
        return None
    from pipestages.tfcompat import tf

    resolvers = tf.distribute.cluster_resolver
    return _from_tf_config(resolvers) if os.environ.get("TF_CONFIG", "").strip() else _from_slurm(resolvers)


def _from_tf_config(resolvers: Any) -> Optional[Layout]:
    try:
        unknown = sorted(set(json.loads(os.environ["TF_CONFIG"]).keys()) - {"cluster", "task"})
        resolver = resolvers.TFConfigClusterResolver()
        jobs = {job.lower(): addresses for job, addresses in resolver.cluster_spec().as_dict().items()}
        own = (str(resolver.task_type).lower(), resolver.task_id)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"TF_CONFIG cannot be read ({error}). It looks like {_EXAMPLE}.") from None
    for key in unknown:  # others, such as "environment", are common and harmless
        if not jobs and suggest(key, ["cluster"]):
            raise UserError(f"TF_CONFIG has the key {key!r}.{suggest(key, ['cluster'])}")
    tasks = _tasks(jobs, "TF_CONFIG")
    if not tasks or (len(tasks) == 1 and own[0] in (tasks[0].job, "none")):
        return None
    for task in tasks:
        if (task.job, task.index) == own:
            return Layout(tasks, task)
    counts = " and ".join(f"{len(addresses)} of type {job}" for job, addresses in jobs.items())
    raise UserError(f"TF_CONFIG's task has the type {own[0]} and the index {own[1]}, but its cluster has {counts}.")


def _from_slurm(resolvers: Any) -> Layout:
    first_port = _first_slurm_port()
    try:
        count = int(os.environ["SLURM_STEP_NUM_TASKS"])
        # The resolver makes a task only where it can count a GPU for it. Which GPUs a task sees is left to Slurm.
        resolver = resolvers.SlurmClusterResolver(
            {"worker": count}, first_port, gpus_per_node=count, gpus_per_task=1, auto_set_gpu=False
        )
        addresses = resolver.cluster_spec().job_tasks("worker")
        # The resolver sorts nodes as text and assumes ranks in blocks, so its own idea of this task may be wrong.
        index = addresses.index(f"{os.environ['SLURMD_NODENAME']}:{first_port + int(os.environ['SLURM_LOCALID'])}")
    except (KeyError, ValueError, RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"Slurm's variables do not describe a cluster ({type(error).__name__}: {error}). Start the program with "
            "srun --ntasks-per-node=N, or set TF_CONFIG: {} makes each task work alone."
        ) from None
    if len({address.rpartition(":")[0] for address in addresses}) == 1:  # one node needs no secret
        addresses = [f"127.0.0.1:{address.rpartition(':')[2]}" for address in addresses]
    tasks = _tasks({"worker": addresses}, "Slurm's cluster")
    return Layout(tasks, tasks[index])


def _first_slurm_port() -> int:
    """By default it follows from the job step, so that steps which share a node seldom meet."""
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    port = os.environ.get("PIPESTAGES_PORT") or 10000 + 64 * (zlib.crc32(step.encode()) % 256)
    return values.checked("PIPESTAGES_PORT", port, values.integer(1, 65535))


def _tasks(jobs: Dict[str, Any], source: str) -> Tuple[Task, ...]:
    for job, addresses in jobs.items():
        if job not in _JOBS:
            raise UserError(
                f"{source} has the job {job!r}, but a pipeline has only workers and a chief: variables live with their "
                f"stages, and the chief evaluates.{suggest(job, _JOBS)}"
            )
        if isinstance(addresses, dict) and addresses:
            raise UserError(f"{source} leaves out some tasks of the job {job!r}. List all their addresses.")
    tasks = tuple(_task(job, *entry, source) for job in _JOBS for entry in enumerate(jobs.get(job, ())))
    seen: Dict[str, Task] = {}
    for task in tasks:
        if seen.setdefault(task.address, task) is not task:
            raise UserError(f"{source} gives one address to {seen[task.address]} and {task}.")
    return tasks


def _task(job: str, index: int, address: str, source: str) -> Task:
    match = _ADDRESS.fullmatch(address.strip())
    if not match or not 0 < int(match.group(2)) < 65536:
        raise UserError(f"{source} has the address {address!r} for {job} {index}. Write it as HOST:PORT.")
    return Task(job, index, match.group(1).lower(), int(match.group(2)))
