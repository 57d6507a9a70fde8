"""A strict imitation of `tensorflow.python.ipu` in any release. It shares no code with pipestages."""

import contextlib
import copy
import enum
import functools
import sys
import types
from types import SimpleNamespace

from tensorflow.python.ops import control_flow_ops

from pipestages.tfcompat import tf
from tests.graphcore import machine
from tests.graphcore.releases import DEPRECATED, MODULES, SIGNATURES, entries

PACKAGE = "tensorflow.python.ipu"


class Group:
    """A node of an IPUConfig, which knows its names and their types."""

    def __init__(self, **defaults):
        vars(self).update(defaults)

    def __getattr__(self, name):
        raise (AttributeError if name.startswith("__") else ValueError)(
            f"{name} is not a valid attribute of this config"
        )

    def __setattr__(self, name, value):
        if not isinstance(value, (int, list) if name.endswith("select_ipus") else type(getattr(self, name))):
            raise TypeError(f"{name} cannot be {value!r}")
        vars(self)[name] = value


class Sdk:
    """The public names are the vendor's. `calls` has the arguments that each function with a known signature got."""

    PipelineSchedule = enum.IntEnum("PipelineSchedule", "Grouped Interleaved Sequential", start=0)
    RecomputationMode = enum.Enum(
        "RecomputationMode", "Auto RecomputeThenBackpropagate RecomputeAndBackpropagateInterleaved", start=0
    )
    GradientAccumulationReductionMethod = enum.Enum("Reduction", "SUM MEAN RUNNING_MEAN", start=0)
    IPUOutfeedMode = enum.Enum("IPUOutfeedMode", {"ALL": "all", "LAST": "get_last"})
    SchedulingAlgorithm = enum.Enum("SchedulingAlgorithm", "CHOOSE_BEST CLUSTERING SHORTEST_PATH")
    _ALL_DEVICES = -1

    class StochasticRoundingBehaviour(enum.Enum):
        OFF, ON = 0, 1

        @classmethod
        def from_bool(cls, value):
            return cls(int(value))

    def __init__(self, release):
        self.release, self.calls = release, {name: [] for name in SIGNATURES}
        self.options, self.feed_names, self.seeds = None, set(), []
        self.device, self.compiling, self.pipelines_compiled = None, False, 0
        self.session, self.tracing = None, None
        self.runs, self.is_running = 0, False
        for name in ("pipeline", "compile", "configure_ipu_system"):
            setattr(self, name, self._strict(name, getattr(self, "_" + name)))
        kinds = [machine.IPUInfeedQueue, machine.IPUOutfeedQueue, machine.CrossReplicaOptimizer]
        for kind in kinds + [machine.PipelineStageOptions, machine.OptimizerFunctionOutput]:
            start = self._strict(kind.__name__, lambda own, given, kind=kind: kind.__init__(own, self, given), ["self"])
            setattr(self, kind.__name__, type(kind.__name__, (kind,), {"__init__": start}))

    def install(self, monkeypatch):
        """Make the release's modules importable, change what its TensorFlow changes, and follow the sessions."""
        modules = {"": types.ModuleType(PACKAGE)}
        for home, names in MODULES.items():
            for name in entries(names, self.release):
                setattr(modules.setdefault(home, types.ModuleType(home)), name, getattr(self, name))
        modules.update({home: types.ModuleType(home) for home in ("ops", "optimizers")})
        for home, module in modules.items():
            module.__path__ = []
            monkeypatch.setitem(sys.modules, f"{PACKAGE}.{home}".rstrip("."), module)
        run = tf.Session.run

        def noting_run(session, *args, **kwargs):
            if self.is_running:  # the machine calls back
                return run(session, *args, **kwargs)
            self.session, self.runs, self.is_running = session, self.runs + 1, True
            try:
                return run(session, *args, **kwargs)
            finally:
                self.is_running = False

        monkeypatch.setattr(tf.nn, "fused_batch_norm", machine.fused_batch_norm)
        monkeypatch.setattr(tf.Session, "run", noting_run)
        return self

    def _strict(self, name, body, first=()):
        """A decorated function with the release's very signature, which refuses what the release deprecates."""
        scope = {"ga": self}
        exec(f"def {name}({', '.join([*first, *entries(SIGNATURES[name], self.release)])}): return locals()", scope)

        @functools.wraps(scope[name])
        def function(*args, **kwargs):
            assert not set(kwargs).intersection(entries(DEPRECATED.get(name, ""), self.release)), "deprecated"
            given = dict(scope[name](*args, **kwargs))
            own = [given.pop(parameter) for parameter in first]
            self.calls[name].append(given)
            return body(*own, given)

        return function

    def _pipeline(self, given):
        assert self.compiling and not self.pipelines_compiled, "a compiled computation holds one pipeline"
        self.pipelines_compiled += 1
        return machine.Pipeline(self, given).op

    def _compile(self, given):
        assert self.device and not self.compiling, "not placed on an IPU, or compiled twice"
        inputs = [tf.convert_to_tensor(value) for value in given["inputs"] or ()]
        context = control_flow_ops.XLAControlFlowContext()
        self.compiling, self.pipelines_compiled = True, 0
        context.Enter()
        try:
            return given["computation"](*inputs)
        finally:
            context.Exit()
            self.compiling = False

    @contextlib.contextmanager
    def ipu_scope(self, device):
        self.device = device
        try:
            with tf.variable_scope(tf.get_variable_scope(), use_resource=True, auxiliary_name_scope=False):
                yield
        finally:
            self.device = None

    def cross_replica_sum(self, x, replica_group_size=None, name=None):
        return self.tracing.join(x, replica_group_size)

    def replication_index(self, name=None):
        self.tracing.indices.append(tf.placeholder(tf.int32, []))
        return self.tracing.indices[-1]

    def recomputation_checkpoint(self, tensors, name=None):
        return tf.nest.map_structure(lambda tensor: tf.identity(tensor, "vendor_checkpoint"), tensors)

    def move_variable_initialization_to_cpu(self, graph=None):
        assert not self.compiling

    def reset_ipu_seed(self, seed, device="/device:IPU:0", cpu_device="cpu", experimental_identical_replicas=False):
        assert self.options is not None
        self.seeds.append((seed, device, experimental_identical_replicas))

    def IPUConfig(self):
        rounding = self.StochasticRoundingBehaviour.OFF if self.release >= "2.5" else False
        options = Group(
            auto_select_ipus=[],
            select_ipus=[],
            allow_recompute=False,
            io_tiles=Group(num_io_tiles=0, place_ops_on_io_tiles=False),
            floating_point_behaviour=Group(inv=False, div0=False, oflo=False, esr=rounding),
            scheduling=Group(algorithm=self.SchedulingAlgorithm.CHOOSE_BEST),
            convolutions=Group(poplar_options={}),
            optimizations=Group(enable_graph_outlining=True),
        )
        if self.release == "3.4":  # the only release of which all the names are known
            buffers = ("cross_replica_sum", "reduce_scatter", "reduce_many")
            vars(options.optimizations).update({f"maximum_{name}_buffer_size": 0 for name in buffers})
            vars(options.optimizations).update(minimum_remote_tensor_size=128)
            vars(options).update(norms=Group(use_stable_statistics=False), compilation_poplar_options={})
        vars(options)["configure_ipu_system"] = lambda: self.configure_ipu_system(options)
        return options

    def create_ipu_config(
        self, disable_graph_outlining=False, max_cross_replica_sum_buffer_size=0, scheduler_selection=""
    ):
        return SimpleNamespace(
            scheduler=scheduler_selection,
            device_config=[],
            speed_size_config=SimpleNamespace(allow_recompute=False),
            outline=not disable_graph_outlining,
        )

    def auto_select_ipus(self, opts, num_ipus):
        opts.device_config += [SimpleNamespace(auto_count=count) for count in tf.nest.flatten(num_ipus)]
        return opts

    def set_recomputation_options(self, opts, allow_recompute=True):
        opts.speed_size_config.allow_recompute = allow_recompute
        return opts

    def set_floating_point_behaviour_options(self, opts, inv=True, div0=True, oflo=True, esr=True, nanoo=True):
        opts.floating_point_behaviour = SimpleNamespace(inv=inv, div0=div0, oflo=oflo, esr=esr, nanoo=nanoo)
        return opts

    def _configure_ipu_system(self, given):
        options = given["config"]
        if isinstance(options, Group):
            by_id = [0] * len(tf.nest.flatten(options.select_ipus))
            older = self.auto_select_ipus(self.create_ipu_config(), by_id or options.auto_select_ipus)
            older.num_io_tiles = options.io_tiles.num_io_tiles
            options = self.set_recomputation_options(older, options.allow_recompute)
        assert given.get("reset_configuration") or self.options in (None, options), "can be configured only once"
        self.options = copy.deepcopy(options)

    def get_ipu_config(self, session=None):
        if self.options is None:
            raise RuntimeError("No IPU devices configured.")
        return [copy.deepcopy(self.options)]
