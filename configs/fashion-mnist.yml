# ResNet-8 in two stages on Fashion-MNIST. Debian's package dataset-fashion-mnist puts the four IDX files in data_dir.
model: resnet
model_size: 8
dataset: fashion-mnist
data_dir: /usr/share/datasets/fashion-mnist
# The run is too short, and the network too small, to need augmentation.
flip: false
crop_padding: 0

pipeline_splits: [stage2/unit1]
micro_batch_size: 16
gradient_accumulation_count: 4

epochs: 9
optimiser: momentum
abs_learning_rate: 0.2
lr_schedule: cosine
warmup_epochs: 0.2
weight_decay: 2.0e-4
label_smoothing: 0.1
logs_per_epoch: 10
