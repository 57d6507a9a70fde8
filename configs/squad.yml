# Question answering on SQuAD files. The architecture and the vocabulary come from init_checkpoint.
#   pipestages eval squad --set init_checkpoint=deepset/bert-base-cased-squad2 --set predict_file=dev-v1.1.json
#   pipestages train squad --set init_checkpoint=google-bert/bert-base-uncased \
#       --set train_file=train-v1.1.json --set predict_file=dev-v1.1.json
# For SQuAD 2.0, add --set version_2_with_negative=true.
model: bert
task: SQuAD

seq_length: 384
doc_stride: 128
max_query_length: 64
trim_padding: true

micro_batch_size: 1
gradient_accumulation_count: 32

epochs: 2
optimizer: adamw
base_learning_rate: 5.0e-5
warmup: 0.1
steps_per_logs: 10
