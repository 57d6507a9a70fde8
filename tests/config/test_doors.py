"""Every key means the same on the command line and in a script's `opts`. The keys come from their tables."""

import functools
import re
from unittest import mock

import numpy as np
import pytest

import bert.keys
import pipestages as ps
import resnet.keys
from pipestages import compose
from pipestages.config.keys import COMMON_KEYS
from pipestages.errors import UserError
from pipestages.run import Config, Mode
from pipestages.run.job import load_model
from pipestages.run.runner import Runner, fresh_graph
from pipestages.tfcompat import tf
from tests.bert.helpers import TINY

BASES = {
    "bert": TINY,
    "resnet": {"model": "resnet", "dataset": "imagenet", "pipeline_splits": "stage2/unit1", "replicas": "2"},
}
# Between them, these settings have a model read each key that it ever reads.
VARIANTS = {
    "bert": [{"optimizer": name} for name in ("adamw", "lamb", "momentum")],
    "resnet": [
        {"optimiser": "LARS", "dataset": "folder", "num_classes": 2},
        {"optimiser": "RMSprop", "label_smoothing": 0.1},
    ],
}
KEYS = {
    (model, key.name): key
    for model, own in (("bert", bert.keys.KEYS), ("resnet", resnet.keys.KEYS))
    for key in (*COMMON_KEYS, *own)
}

# Values are text, as from `--set`. A key that takes none of these, and is no choice, needs an entry in SAMPLES.
TEXTS = ["false", "true", "2", "4", "16", "24", "0.5", "-500", "3", "10"]
SAMPLES = {
    "kernels": ["XLA=none in_flight=2"],
    "precision_policy": ["bf16"],
    "init_checkpoint": ["."],
    "hub_commits": [{"owner/model": "abc"}],
    "task_name": ["STS-B"],
    "class_names": ["cat,dog"],
    "device_mapping": ["1,0"],
    "layers_per_ipu": ["0,2"],
    "pipeline_stages": [["emb,pos", "hid,hid", "mlm,nsp"]],
    "pipeline_splits": ["fc1", "AUTO"],
    "loss_scaling_by_step": [{"0": "8"}],
    "lr_schedule_by_step": [{"0": "8"}],
}
FEEDS_AND_LOOP = {"inputs", "infeed_queue", "outfeed_queue", "outfeed_mask", "expected_steps"}


class Reached(Exception):
    """Ends a build where it calls `pipeline()`."""


def command_line(settings):
    model = load_model(settings)
    with fresh_graph(model.config):
        Runner(model, Mode.TRAIN).build(tf.data.Dataset.from_tensors(0))


def script(opts):
    with tf.Graph().as_default():
        if opts["model"] == "bert":
            bert.build_network(None, None, opts=opts, learning_rate=0.1)
        else:
            resnet.calculate_loss(tf.zeros([1, 2]), tf.zeros([1], tf.int32), opts)
            resnet.basic_pipelined_training_step(resnet.staged_model, opts, 0.1, None, None)


def built_by(door, settings):
    """What reaches `pipeline()`, or else the refusal; and the values that were read from a config on the way."""
    read, look_up = {}, Config.__getitem__

    def spy(config, name):
        read[name] = look_up(config, name)
        return read[name]

    def pipeline(computational_stages, optimizer_function, device_mapping=None, **keywords):
        training = optimizer_function
        found = {name: plain(value) for name, value in keywords.items() if name not in FEEDS_AND_LOOP}
        found.update(devices=list(device_mapping or range(len(computational_stages))))
        found.update(seed=tf.get_default_graph().seed or 0, optimizer=plain(training.optimizer(0.1)))
        found.update(scales=plain([training.loss_scale, training.gradient_scale]))
        raise Reached(found)

    reads, calls = mock.patch.object(Config, "__getitem__", spy), mock.patch.object(ps, "pipeline", pipeline)
    trainings = mock.patch.object(compose.Training, "optimizer_function", lambda training, outputs: training)
    with reads, calls, trainings, pytest.raises((Reached, UserError)) as end:
        door(settings)
    return end.value.args[0], read


def plain(value):
    """Objects as comparable data. `lr_scale` cancels; a script that names no loss scale has 1, to see its own rate."""
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, ps.schedule.Schedule) or not hasattr(value, "__dict__"):
        return value
    return type(value).__name__, {name: plain(item) for name, item in vars(value).items() if "lr_scale" not in name}


@functools.lru_cache(maxsize=None)
def read_by_scripts(model):
    return {name for variant in VARIANTS[model] for name in built_by(script, {**BASES[model], **variant})[1]}


def samples(model, key):
    if key.name in SAMPLES or key.name == "model":
        return SAMPLES.get(key.name, [model])
    try:
        key.type("?")
    except ValueError as error:
        choices = re.fullmatch(r"expected one of (.*?)\.( Did you.*)?", str(error))
        if choices:
            return [name.upper() for name in reversed(choices.group(1).split(", "))]
    return TEXTS


@pytest.mark.parametrize("model, name", KEYS)
def test_a_key_means_the_same_through_every_door(model, name, caplog):
    key, accepted = KEYS[model, name], 0
    spelling = name if name == "model" else (name, *key.aliases)[-1].upper().replace("_", "-")
    for value in samples(model, key):
        settings = {**{other: raw for other, raw in BASES[model].items() if other != name}, spelling: value}
        actual, read = built_by(script, settings)
        reported = [word for word in (name, spelling) if re.search(rf"[:,] {word}[,.]", caplog.text)]
        expected, read_by_command = (actual, read) if key.commands_only else built_by(command_line, settings)
        if value == "AUTO":
            assert "Only the commands plan" in actual
            return
        assert actual == expected
        if isinstance(actual, str):
            continue
        assert reported or (not key.commands_only and (name in read_by_scripts(model) or name == "model"))
        assert read.get(name) is None or read[name] == read_by_command.get(name, read[name])
        accepted += 1
        if accepted == 2:
            break
    assert accepted or name == "weight_avg_exp"


def test_the_optimizer_follows_an_alias():
    assert "LARS" in str(plain(resnet.get_optimizer({"optimizer": "lars"})(0.1)))


def test_a_script_may_give_objects_for_values():
    table = ps.schedule.build_schedule("Grouped", [0, 1], 2)
    opts = {"pipeline_schedule": table, "enable_recomputation": (True, False), "device_mapping": np.array([1, 0])}
    found, _ = built_by(script, {**BASES["resnet"], **opts, "kernels": ps.Kernels(xla="none")})
    assert found["pipeline_schedule"] is table
    assert (found["recompute"], found["devices"], found["kernels"]) == ([True, False], [1, 0], "xla=none")


def test_a_script_s_own_keys_are_left_to_it_and_reported_once(caplog):
    def own_model(opts):
        return [tf.identity] * opts["depth"]

    def door(opts):
        with tf.Graph().as_default():
            resnet.basic_pipelined_training_step(own_model, opts, 0.1, None, None)

    opts = {"depth": 3, "dataset": "my photos", "model_size": "large", "epochs": -1}
    assert built_by(door, opts)[0]["devices"] == [0, 1, 2]
    assert built_by(door, {**opts, "pipeline": "no"})[0]["devices"] == [0]
    assert caplog.text.count("left to your program: depth, epochs.") == 1
