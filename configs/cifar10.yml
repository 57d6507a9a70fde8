# ResNet-20 in two stages on the binary version of CIFAR-10: pipestages train cifar10 --set data_dir=FOLDER
model: resnet
model_size: 20
dataset: cifar-10

pipeline_splits: [stage2/unit2]
micro_batch_size: 32
gradient_accumulation_count: 4

epochs: 50
optimiser: momentum
abs_learning_rate: 0.1
lr_schedule: cosine
warmup_epochs: 1
weight_decay: 5.0e-4
label_smoothing: 0.05
logs_per_epoch: 10
