# ResNet-8 in two stages on Fashion-MNIST. Debian's package dataset-fashion-mnist puts the four IDX files in data_dir.
model: resnet
model_size: 8
dataset: fashion-mnist
data_dir: /usr/share/datasets/fashion-mnist
crop_padding: 0  # Shifts pay off only in far longer runs.

pipeline_splits: [stage2/unit1]
micro_batch_size: 32
gradient_accumulation_count: 4

epochs: 8
optimiser: momentum
abs_learning_rate: 0.15
lr_schedule: cosine
warmup_epochs: 0.5
weight_decay: 5.0e-4
label_smoothing: 0.1
logs_per_epoch: 10
