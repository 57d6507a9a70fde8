"""A session with one task's server, and the queues there that hold its messages."""

import json
from typing import Any, Dict, Tuple

from pipestages.cluster.layout import Task
from pipestages.tfcompat import ping, tf

NEWS, INTRODUCTION = "news", "introduction"


class Mailbox:
    """A connection to one task's message queues. Every call waits for as long as the task does not answer."""

    def __init__(self, task: Task, target: str) -> None:
        self._task = task
        with tf.Graph().as_default() as graph, tf.device(f"{task.name}/device:CPU:0"):
            self._text = tf.placeholder(tf.string, [])
            queues = {
                topic: tf.FIFOQueue(-1, tf.string, shared_name=f"pipestages_{topic}") for topic in (NEWS, INTRODUCTION)
            }
            self._posts = {topic: queue.enqueue(self._text) for topic, queue in queues.items()}
            self._takes = {topic: queue.dequeue() for topic, queue in queues.items()}
            self._nothing = tf.no_op()
        config = tf.ConfigProto(device_filters=[task.name])  # or the session would wait for every other task too
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.Session(target, graph, config)

    def open(self) -> None:
        self._session.run(self._nothing)

    def ping(self) -> None:
        """Raises `AbortedError` if another process has taken the task's place since `open`."""
        ping(self._session)

    def post(self, topic: str, **message: Any) -> None:
        self._session.run(self._posts[topic], {self._text: json.dumps(message)})

    def take(self, topic: str) -> Dict[str, Any]:
        return json.loads(self._session.run(self._takes[topic]).decode())

    def devices(self) -> Tuple[str, ...]:
        """The task's GPUs, or else its CPU."""
        gpus = [device.name for device in self._session.list_devices() if device.device_type == "GPU"]
        return tuple(gpus or [f"{self._task.name}/device:CPU:0"])
