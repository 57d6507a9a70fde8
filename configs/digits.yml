# The default run: ResNet-8 in two stages on the bundled UCI handwritten digits.
model: resnet
model_size: 8
dataset: digits

pipeline_splits: [stage2/unit1]
micro_batch_size: 32
gradient_accumulation_count: 4

epochs: 30
optimiser: momentum
abs_learning_rate: 0.2
lr_schedule: cosine
warmup_epochs: 2
weight_decay: 5.0e-4
label_smoothing: 0.1
BN_decay: 0.9
