# BERT-mini (4 layers of width 256) on generated data: pipestages bench bert
defaults:
  config: bert-tiny
  set:
    generated_data: true
    hidden_size: 256
    num_hidden_layers: 4
    num_attention_heads: 4
    intermediate_size: 1024
    # Two stages with the layers shared out evenly, whatever the depth and the task.
    pipeline_stages: null
    device_mapping: null
  steps: 10

pretraining:
  description: The same global batch, cut into small and large micro-batches.
  sweep:
    - [micro_batch_size, gradient_accumulation_count]
    - [1, 32]
    - [4, 8]

squad-training:
  set: {task: SQuAD, seq_length: 384, micro_batch_size: 1, gradient_accumulation_count: 8}

squad-latency:
  description: One micro-batch at a time, as a server would answer.
  mode: predict
  set: {task: SQuAD, seq_length: 384, gradient_accumulation_count: 1}
  sweep:
    micro_batch_size: [1, 4]
  steps: 100
