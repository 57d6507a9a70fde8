# Sentence classification and regression on GLUE files. The architecture and the vocabulary come from init_checkpoint.
#   pipestages train glue --set init_checkpoint=google/bert_uncased_L-2_H-128_A-2 --set task_name=sst2 --set data_dir=DIR
model: bert
task: GLUE

seq_length: 128
trim_padding: true

micro_batch_size: 8
gradient_accumulation_count: 4

epochs: 4
optimizer: adamw
base_learning_rate: 3.0e-4  # For models of a few layers. BERT-base and BERT-large need about a tenth of it.
warmup: 0.1
steps_per_logs: 10
