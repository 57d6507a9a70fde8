"""What each release of Graphcore's TensorFlow 1 wheel takes.

The facts are from tensorflow/python/ipu in the r1.15 release branches of github.com/graphcore/tensorflow (Apache-2.0).
An entry `name=default@2.1-2.3` exists in those releases; either end may be open.
"""

RELEASES = ["1.2", "1.3", "1.4", *(f"2.{minor}" for minor in range(7)), *(f"3.{minor}" for minor in range(5))]

SIGNATURES = {
    "pipeline": """
        computational_stages pipeline_depth@-1.2 pipeline_depth=None@1.3-1.4 gradient_accumulation_count=None@1.3-
        gradient_accumulation_dtype=None@1.4- repeat_count=1 batch_serialization_iterations=1@1.3- inputs=None
        infeed_queue=None outfeed_queue=None optimizer_function=None device_mapping=None pipeline_schedule=None
        recomputation_mode=None@1.4- forward_propagation_stages_poplar_options=None
        backward_propagation_stages_poplar_options=None weight_update_poplar_options=None
        offload_weight_update_variables=True@-1.2 offload_weight_update_variables=None@1.3-
        replicated_optimizer_state_sharding=False@1.3- offload_activations=None@1.3-
        offload_gradient_accumulation_buffers=None@1.3- replicated_weight_sharding=None@1.3- offload_weights=None@1.3-
        continuous_weight_updates=False outfeed_loss=False accumulate_outfeed=False@2.1-
        accumulate_outfeed_dtype=None@2.1- outfeed_mask=None@2.2-
        reduction_method=ga.GradientAccumulationReductionMethod.SUM@2.5- name=None""",
    "PipelineStageOptions": "convolution_options=None matmul_options=None slice_options=None@2.3-",
    "OptimizerFunctionOutput": """
        opt loss compute_gradients_args=None@2.1- compute_gradients_kwargs=None@2.1- apply_gradients_args=None@2.1-
        apply_gradients_kwargs=None@2.1-""",
    "IPUInfeedQueue": """
        dataset feed_name@-2.1 feed_name=None@2.2-2.3 device_ordinal=0 replication_factor=1@-2.3
        data_to_prefetch=1@-2.3 prefetch_depth=None@1.3- optimise_latency=False@2.5-""",
    "IPUOutfeedQueue": """
        feed_name@-2.1 feed_name=None@2.2-2.3 outfeed_mode=None outfeed_all=None@-1.4 device_ordinal=0
        replication_factor=1@-2.0 replication_factor=None@2.1-2.3 io_batch_size=1@-2.3 buffer_depth=1@2.4-2.5
        buffer_depth=3@2.6- optimise_latency=False@2.5-""",
    "CrossReplicaOptimizer": "opt name='CrossReplicaOptimizer'",
    "compile": "computation inputs=None",
    "configure_ipu_system": "config device='cpu' reset_configuration=True@2.1-",
}
DEPRECATED = {
    "pipeline": "pipeline_depth@1.3-1.4",
    "IPUInfeedQueue": "replication_factor@2.1-2.3 data_to_prefetch@2.1-2.3 feed_name@2.2-2.3",
    "IPUOutfeedQueue": "outfeed_all@-1.4 replication_factor@2.1-2.3 io_batch_size@2.1-2.3 feed_name@2.2-2.3",
}
MODULES = {
    "ops.pipelining_ops": """
        pipeline PipelineSchedule PipelineStageOptions OptimizerFunctionOutput RecomputationMode@1.4-
        recomputation_checkpoint@1.4- _ALL_DEVICES@2.2-""",
    "ops.cross_replica_ops": "cross_replica_sum",
    "ops.replication_ops": "replication_index",
    "optimizers.cross_replica_optimizer": "CrossReplicaOptimizer",
    "optimizers.gradient_accumulation_optimizer": "GradientAccumulationReductionMethod@2.5-2.5",
    "gradient_accumulation": "GradientAccumulationReductionMethod@2.6-",
    "ipu_infeed_queue": "IPUInfeedQueue",
    "ipu_outfeed_queue": "IPUOutfeedQueue IPUOutfeedMode",
    "ipu_compiler": "compile",
    "scopes": "ipu_scope",
    "config": """
        IPUConfig@2.1- configure_ipu_system@2.1- get_ipu_config@2.1- SchedulingAlgorithm@2.1-
        StochasticRoundingBehaviour@2.5-""",
    "utils": """
        configure_ipu_system move_variable_initialization_to_cpu reset_ipu_seed create_ipu_config@-2.3
        auto_select_ipus@-2.3 set_recomputation_options@-2.3 set_floating_point_behaviour_options@-2.3""",
}


def entries(text, release):
    """Those of the entries in `text` that `release` has."""
    found = []
    for word in text.split():
        entry, _, span = word.partition("@")
        first, _, last = span.partition("-")
        if (first or RELEASES[0]) <= release <= (last or RELEASES[-1]):
            found.append(entry)
    return found
