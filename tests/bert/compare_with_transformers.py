"""Compares our BERT with the `transformers` library's. Not a default test: it downloads models and needs torch.

python -m tests.bert.compare_with_transformers logits [MODEL]
python -m tests.bert.compare_with_transformers squad MODEL FILE [--run DIR]
python -m tests.bert.compare_with_transformers tokens FILE MODEL...
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import pipestages as ps
from bert import data, layout
from bert.data.tokenizer_files import read_tokenizer, write_tokenizer
from bert.vocabulary import load_tokenizer
from pipestages.run import Mode
from pipestages.run.job import load_job, load_model

LOGIT_TOLERANCE = 1e-4
F1_TOLERANCE = 0.5


def pipelined_logits(model, examples):
    """The masked-word and next-sentence logits of a pre-training model, through its pipeline."""
    from bert.program import network
    from pipestages import compose
    from pipestages.run.weights import initialise
    from pipestages.tfcompat import tf

    config, size = model.config, model.config["micro_batch_size"]
    with tf.Graph().as_default():
        logits = compose.Network(network(config, Mode.PREDICT).layers, ["mlm_logits", "nsp_logits"])
        assignment = compose.Assignment(layout.layer_names(config["pipeline_stages"]), config["device_mapping"])
        infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(examples).batch(size, drop_remainder=True))
        outfeed = ps.OutfeedQueue()
        op = ps.pipeline(
            **compose.pipeline_arguments(logits, assignment),
            gradient_accumulation_count=len(examples["input_ids"]) // size,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
        )
        results = outfeed.dequeue()
        with ps.Session() as session:
            initialise(session, model, Mode.PREDICT, None)
            session.run(infeed.initializer)
            session.run(op)
            return [array.reshape(-1, array.shape[-1]) for array in session.run(results)]


def torch_inputs(examples, rows=slice(None), length=None):
    import torch

    fields = {"input_ids": "input_ids", "attention_mask": "input_mask", "token_type_ids": "segment_ids"}
    return {theirs: torch.tensor(examples[ours][rows, :length]).long() for theirs, ours in fields.items()}


def compare_logits(options):
    import transformers

    model = load_model({"model": "bert", "init_checkpoint": options.model, "micro_batch_size": 2, "shards": 2})
    examples = data.generated("pretraining", data.Shape(vocab_size=model.config["vocab_size"]), count=16).arrays()
    ours = pipelined_logits(model, examples)

    result = transformers.BertForPreTraining.from_pretrained(options.model).eval()(**torch_inputs(examples))
    masked = np.take_along_axis(result.prediction_logits.numpy(), examples["masked_lm_positions"][..., None], axis=1)
    theirs = masked.reshape(ours[0].shape), result.seq_relationship_logits.numpy()
    differences = [np.abs(a - b).max() for a, b in zip(ours, theirs)]
    print("Largest difference: masked-word logits {:.1e}, next-sentence logits {:.1e}".format(*differences))
    return max(differences) <= LOGIT_TOLERANCE


def compare_squad(options):
    """Runs transformers on the windows of the bundled config, each without its padding."""
    import transformers
    from tqdm import trange

    config = load_job("squad", overrides=[{"init_checkpoint": options.model}]).model.config
    shape = data.Shape(config["seq_length"], config["vocab_size"])
    questions = data.read_squad(options.file)
    windows = data.SquadWindows(questions, load_tokenizer(config), shape, config["doc_stride"])
    examples = windows.arrays()
    reader = transformers.BertForQuestionAnswering.from_pretrained(options.model).eval()
    starts, ends = np.full((2, len(windows), shape.seq_length), -1e4, np.float32)
    for row in trange(len(windows)):
        length = examples["input_mask"][row].sum()
        result = reader(**torch_inputs(examples, slice(row, row + 1), length))
        starts[row, :length], ends[row, :length] = result.start_logits[0].numpy(), result.end_logits[0].numpy()
    answers = data.decode_answers(windows, starts, ends, data.Decoding())
    metrics = data.squad_metrics(questions, answers)
    print(f"transformers, {len(windows)} windows: {metrics}")
    options.output.mkdir(parents=True, exist_ok=True)
    data.write_answers(answers, options.output)
    return options.run is None or compare_runs(options.run, options.output, metrics["f1"])


def compare_tokens(options):
    """Splits the questions and passages of a SQuAD file with each model's tokenizer, and with its export."""
    import transformers

    questions, is_same = data.read_squad(options.file), True
    texts = sorted({text for question in questions for text in (question.text, question.passage)})
    for model in options.models:
        ours = data.Tokenizer(model)
        ids = [[ours.cls_id, *row.tolist(), ours.sep_id] for row in ours.encode(texts)]
        with tempfile.TemporaryDirectory() as export:
            write_tokenizer(read_tokenizer(model), Path(export), 512)
            theirs = [transformers.AutoTokenizer.from_pretrained(one)(texts)["input_ids"] for one in (model, export)]
        equal = sum(a == b == c for a, b, c in zip(ids, *theirs))
        print(f"{model}: {equal} of {len(texts)} texts have the same ids")
        is_same &= equal == len(texts)
    return is_same


def compare_runs(run, reference, f1):
    ours, theirs = (json.loads((folder / "predictions.json").read_bytes()) for folder in (run, reference))
    metrics = json.loads((run / "results.json").read_bytes())["metrics"]
    print(
        f"pipestages: {metrics}; {sum(ours[key] == theirs[key] for key in theirs)} of {len(theirs)} answers are equal"
    )
    return abs(metrics["f1"] - f1) <= F1_TOLERANCE


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    logits = commands.add_parser("logits")
    logits.add_argument("model", nargs="?", default="google/bert_uncased_L-2_H-128_A-2")
    logits.set_defaults(compare=compare_logits)
    squad = commands.add_parser("squad")
    squad.add_argument("model")
    squad.add_argument("file")
    squad.add_argument("--run", type=Path, help="an output folder of `pipestages eval squad` to compare with")
    squad.add_argument("--output", type=Path, default="runs/transformers", help="where transformers' answers go")
    squad.set_defaults(compare=compare_squad)
    tokens = commands.add_parser("tokens")
    tokens.add_argument("file")
    tokens.add_argument("models", nargs="+")
    tokens.set_defaults(compare=compare_tokens)
    options = parser.parse_args()
    with torch.no_grad():
        return 0 if options.compare(options) else 1


if __name__ == "__main__":
    sys.exit(main())
