"""The stand-in's pipeline and queues: the serial program that the vendor's pipeline equals, looped in Python.

One micro-batch and one update are traced with placeholders. The pipeline op calls back into the running session for
each, and accumulates, joins replicas and outfeeds in NumPy.
"""

import numpy as np

from pipestages.tfcompat import tf

FEED_DTYPES = (tf.float32, tf.float16, tf.int32, tf.int8, tf.uint8, tf.bool)


class PipelineStageOptions:
    def __init__(self, sdk, given):
        assert all(options is None or isinstance(options, dict) for options in given.values())
        vars(self).update(given)


class OptimizerFunctionOutput:
    def __init__(self, sdk, given):
        assert isinstance(given["opt"], tf.train.Optimizer)
        vars(self).update(given)


class CrossReplicaOptimizer(tf.train.Optimizer):
    def __init__(self, sdk, given):
        super().__init__(False, given["name"])
        self._sdk, self._opt = sdk, given["opt"]

    def compute_gradients(self, *args, **kwargs):
        return self._opt.compute_gradients(*args, **kwargs)

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        pipeline = self._sdk.tracing
        means = [(g if g is None else pipeline.join(g, mean=True), variable) for g, variable in grads_and_vars]
        return self._opt.apply_gradients(means, global_step, name)


class Queue:
    def __init__(self, sdk, given):
        assert not tf.get_default_graph()._get_control_flow_context(), "made inside a compiled computation"
        if given.get("feed_name") is not None:
            assert given["feed_name"] not in sdk.feed_names
            sdk.feed_names.add(given["feed_name"])
        self.sdk, self.given = sdk, given

    def check(self, tensors, replicas, ordinal):
        assert all(tensor.dtype in FEED_DTYPES for tensor in tensors), "Unsupported datatype"
        assert self.sdk.release > "2.0" or self.given["replication_factor"] == replicas
        assert self.given["device_ordinal"] == ordinal


class IPUInfeedQueue(Queue):
    def __init__(self, sdk, given):
        super().__init__(sdk, given)
        iterator = tf.data.make_initializable_iterator(given["dataset"])
        self.element, self._initializers = iterator.get_next(), [iterator.initializer]
        assert all(tensor.shape.is_fully_defined() for tensor in tf.nest.flatten(self.element))

    @property
    def initializer(self):
        return self._initializers.pop()


class IPUOutfeedQueue(Queue):
    def __init__(self, sdk, given):
        super().__init__(sdk, given)
        self.keeps_all = sdk.IPUOutfeedMode(given["outfeed_mode"] or "all") is sdk.IPUOutfeedMode.ALL
        self.enqueued, self.entries = False, []
        self.arrivals = []  # for each entry, the number of the Session.run that made it
        if sdk.release < "2.0":
            self.dequeue = lambda: IPUOutfeedQueue.dequeue(self)

    def enqueue(self, tensors):
        assert not self.enqueued, "can only be enqueued once"
        self.enqueued, self.structure = True, tensors
        self.tensors = [tf.convert_to_tensor(value) for value in tf.nest.flatten(tensors)]
        self.dtypes = [tensor.dtype for tensor in self.tensors]
        self.sdk.tracing.queues.append(self)
        return tf.no_op()

    def dequeue(self, wait_for_completion=False):
        def take():
            # From 2.0 a launch returns at once, so the entries of this very run are still on their way.
            waits = wait_for_completion or self.sdk.release < "2.0"
            ready = sum(waits or run < self.sdk.runs for run in self.arrivals)
            entries, self.entries, self.arrivals = self.entries[:ready], self.entries[ready:], self.arrivals[ready:]
            columns = [np.array([e[i] for e in entries], d.as_numpy_dtype) for i, d in enumerate(self.dtypes)]
            return columns if self.keeps_all else [column[-1] for column in columns]

        return tf.nest.pack_sequence_as(self.structure, tf.py_func(take, [], self.dtypes))


class Pipeline:
    def __init__(self, sdk, given):
        self.sdk, self.given, self.ordinal = sdk, given, int(sdk.device.split(":")[-1])
        self._check_arguments()
        count = given["pipeline_depth" if sdk.release == "1.2" else "gradient_accumulation_count"]
        inputs = [tf.convert_to_tensor(value) for value in [count, *given["inputs"]]]
        self.queues, self.joins, self.gradients, self.totals, self.indices = [], [], [], [], []
        sdk.tracing = self
        with tf.control_dependencies(None):
            self.inputs = [tf.placeholder(value.dtype, value.shape) for value in inputs[1:]]
            self._trace()
            self.op = tf.group(tf.py_func(self._run, inputs, []))
        sdk.tracing = None

    def join(self, x, group_size=None, mean=False):
        @tf.custom_gradient
        def joined(x):
            self.joins.append((x, tf.identity(x), group_size, mean))
            return self.joins[-1][1], gradient

        def gradient(upstream):
            if self.sdk.release < "2.1":
                raise LookupError("No gradient defined for operation of the type IpuCrossReplicaSum")
            return self.join(upstream, group_size)

        return joined(x)

    def _check_arguments(self):
        sdk, given = self.sdk, self.given
        stages, self.mapping = given["computational_stages"], given["device_mapping"]
        assert isinstance(self.mapping, (list, tuple)) and len(self.mapping) == len(stages) >= 2
        assert sdk.release >= "2.2" or (all(map(callable, stages)) and min(self.mapping) >= 0)
        assert sdk.release >= "2.3" or not tf.is_tensor(given.get("gradient_accumulation_count"))
        assert isinstance(given["pipeline_schedule"], sdk.PipelineSchedule)
        assert isinstance(given.get("recomputation_mode"), (sdk.RecomputationMode, type(None)))
        options = tf.nest.flatten([value for name, value in given.items() if name.endswith("poplar_options")])
        assert all(one is None or isinstance(one, PipelineStageOptions) for one in options)
        self.method = sdk.GradientAccumulationReductionMethod(given.get("reduction_method", 0)).name

    def _trace(self):
        given, infeed = self.given, self.given["infeed_queue"]
        self.element = tf.nest.map_structure(
            lambda t: tf.placeholder(t.dtype, t.shape), infeed.element if infeed else ()
        )
        keywords = self.element if isinstance(self.element, dict) else {}
        arguments = self.inputs + ([] if keywords else spread(self.element))
        for entry in given["computational_stages"]:
            results = [sealed(function, arguments, keywords) for function in spread(entry)]
            arguments, keywords = [value for result in results for value in spread(result)], {}
        outfed = results[0] if isinstance(results[0], dict) and not given["optimizer_function"] else arguments
        if given["optimizer_function"]:
            result = given["optimizer_function"](*arguments)
            assert isinstance(result, OptimizerFunctionOutput)
            mask = given.get("outfeed_mask") or [False] * len(outfed)
            outfed = result.loss if given["outfeed_loss"] else [v for v, hidden in zip(outfed, mask) if not hidden]
        if tf.nest.flatten(outfed):
            given["outfeed_queue"].enqueue(outfed)
            if given.get("accumulate_outfeed"):
                queue = given["outfeed_queue"]
                queue.dtypes = [
                    accumulator_dtype(tensor, given["accumulate_outfeed_dtype"]) for tensor in queue.tensors
                ]
        pairs = result.opt.compute_gradients(result.loss) if given["optimizer_function"] else []
        self.first_joins, self.joins = self.joins, []
        if pairs:
            self.gradients = [tf.convert_to_tensor(gradient) for gradient, _ in pairs if gradient is not None]
            dtype = given.get("gradient_accumulation_dtype")
            pairs = [(g if g is None else tf.placeholder(dtype or v.dtype.base_dtype, v.shape), v) for g, v in pairs]
            self.totals = [total for total, _ in pairs if total is not None]
            self.update = result.opt.apply_gradients(pairs)

    def _run(self, count, *inputs):
        given, stages = self.given, len(self.mapping)
        shards = 2 ** int(np.ceil(np.log2(max(tf.nest.flatten(self.mapping)) + 1)))
        replicas, spare = divmod(self.sdk.options.device_config[self.ordinal].auto_count, shards)
        assert replicas and not spare, "number of shards needs to divide"
        multiple = {"Grouped": 2 * stages if self.totals else stages, "Interleaved": stages, "Sequential": 1}
        assert getattr(self.sdk.options, "num_io_tiles", 0) or count % multiple[given["pipeline_schedule"].name] == 0
        for queue in self.queues:
            queue.check(queue.tensors, replicas, self.ordinal)
        if given["infeed_queue"]:
            given["infeed_queue"].check(tf.nest.flatten(self.element), replicas, self.ordinal)
        for _ in range(given["repeat_count"]):
            self._step(count * given.get("batch_serialization_iterations", 1), replicas, dict(zip(self.inputs, inputs)))

    def _step(self, count, replicas, inputs):
        gradients, infeed = [], self.given["infeed_queue"]
        for number in range(count):
            feeds = [{**inputs, **dict.fromkeys(self.indices, replica)} for replica in range(replicas)]
            for feed in feeds if infeed else ():
                feed.update(zip(tf.nest.flatten(self.element), tf.nest.flatten(self._fetch(infeed.element))))
            self._join(self.first_joins, feeds)
            results = [self._fetch([self.gradients, [queue.tensors for queue in self.queues]], feed) for feed in feeds]
            gradients.append([result[0] for result in results])
            for index, queue in enumerate(self.queues):
                columns = zip(queue.dtypes, zip(*(result[1][index] for result in results)))
                entry = [np.array(rows if replicas > 1 else rows[0], dtype.as_numpy_dtype) for dtype, rows in columns]
                if number and self.given.get("accumulate_outfeed") and queue is self.given["outfeed_queue"]:
                    entry = [total + value for total, value in zip(queue.entries.pop(), entry)]
                    queue.arrivals.pop()
                queue.entries.append(entry)
                queue.arrivals.append(self.sdk.runs)
        if self.totals:
            reduce = np.sum if self.method == "SUM" else np.mean
            for replica, feed in enumerate(feeds):
                feed.update(zip(self.totals, [reduce(g, axis=0) for g in zip(*(each[replica] for each in gradients))]))
            self._join(self.joins, feeds)
            self._fetch(self.update, feeds[0])

    def _join(self, joins, feeds):
        for source, result, size, mean in joins:
            values = [feed[source] if source in feed else self._fetch(source, feed) for feed in feeds]
            size = size or len(feeds)
            for replica, feed in enumerate(feeds):
                feed[result] = (np.mean if mean else np.sum)(values[replica // size * size :][:size], axis=0)

    def _fetch(self, fetches, feed=None):
        return self.sdk.session.run(fetches, feed, options=tf.RunOptions(inter_op_thread_pool=-1))  # on this thread


def accumulator_dtype(tensor, choice):
    dtype = tensor.dtype if choice is None else choice if isinstance(choice, tf.DType) else choice(tensor)
    if not {dtype, tensor.dtype} <= {tf.float16, tf.float32}:
        raise TypeError(f"An accumulator takes float16 or float32, not {tensor.dtype.name} into {dtype.name}")
    return dtype


def fused_batch_norm(x, scale, offset, mean=None, variance=None, epsilon=0.001, is_training=True):
    """The vendor's tf.nn.fused_batch_norm, whose empty statistics have the dtype of the activations."""
    mean, variance = (tf.constant([], x.dtype) if value is None else value for value in (mean, variance))
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, mean=mean, variance=variance, epsilon=epsilon, is_training=is_training
    )[:3]


def spread(value):
    return list(value) if isinstance(value, (list, tuple)) else [value]


def sealed(function, arguments, keywords):
    """Call a stage, which may use only its arguments, variables and what it makes itself."""
    graph = tf.get_default_graph()
    before = set(graph.get_operations())
    result = function(*arguments, **keywords)
    given = set(tf.nest.flatten([arguments, keywords]))
    for op in set(graph.get_operations()) - before:
        for tensor in op.inputs:
            if tensor.op in before and tensor not in given and tensor.dtype != tf.resource:
                raise ValueError(f"Trying to capture the tensor {tensor.name}")
    return result
