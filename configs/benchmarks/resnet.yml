# ResNets in two stages on generated data: pipestages bench resnet
defaults:
  set:
    generated_data: true
  steps: 10

resnet20-training:
  description: CIFAR-10 shapes, with and without recomputation.
  config: cifar10
  set: {micro_batch_size: 16, gradient_accumulation_count: 8}
  sweep:
    enable_recomputation: [false, true]

resnet50-training:
  description: ImageNet shapes, with a batch that a CPU can manage.
  config: resnet50
  set: {micro_batch_size: 2, gradient_accumulation_count: 4, abs_learning_rate: 0.003}
  steps: 4
  warmup_steps: 1

resnet50-latency:
  description: One micro-batch at a time, as a server would answer.
  config: resnet50
  mode: predict
  set: {gradient_accumulation_count: 1}
  sweep:
    micro_batch_size: [1, 4]
  steps: 40
