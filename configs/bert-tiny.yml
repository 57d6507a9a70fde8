# Pre-trains a two-layer BERT. train_file is a .txt file, or records from `python -m bert.data pretraining`.
#   pipestages train bert-tiny --set train_file=records --set predict_file=records
model: bert
task: pretraining

hidden_size: 128
num_hidden_layers: 2
num_attention_heads: 2
intermediate_size: 512
vocab_size: 30522
vocab_file: google/bert_uncased_L-2_H-128_A-2  # Fetched only when there is text to tokenize.
seq_length: 128
max_predictions_per_seq: 20

# The last stage returns to the first device, which holds the word table that both use.
pipeline_stages: [[emb, pos], [hid, hid], [mlm, nsp]]
device_mapping: [0, 1, 0]
pipeline_schedule: Grouped  # On an IPU, Interleaved cannot return to a device.
micro_batch_size: 4
gradient_accumulation_count: 6

num_train_steps: 200
optimizer: adamw
base_learning_rate: 2.0e-3
warmup: 0.1
steps_per_logs: 10
