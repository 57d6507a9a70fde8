# ResNet-50 v1.5 in two stages on ImageNet TFRecords: pipestages train resnet50 --set data_dir=FOLDER
model: resnet
model_size: 50
dataset: imagenet
batch_norm: true
normalise_input: true

pipeline_splits: [stage2/unit4/relu]
micro_batch_size: 16
gradient_accumulation_count: 16

epochs: 90
optimiser: momentum
abs_learning_rate: 0.1
lr_schedule: cosine
label_smoothing: 0.1
