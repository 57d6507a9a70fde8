"""`pipestages launch`: a cluster of processes on this machine, restarted if one is lost. Loads no TensorFlow."""

from pipestages.cli.launch.arguments import CLUSTER_COMMANDS, add_cluster_arguments, add_launch_command, cluster_options
from pipestages.cli.launch.supervisor import LaunchOptions, launch

__all__ = [
    "CLUSTER_COMMANDS",
    "LaunchOptions",
    "add_cluster_arguments",
    "add_launch_command",
    "cluster_options",
    "launch",
]
