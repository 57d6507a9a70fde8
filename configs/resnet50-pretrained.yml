# Hugging Face's microsoft/resnet-50, downloaded on first use. To label images, or to fine-tune on a folder per class:
#   pipestages predict resnet50-pretrained --set predict_file=photo.jpg
#   pipestages train resnet50-pretrained --set dataset=folder --set data_dir=FOLDER
model: resnet
model_size: 50
model_family: imagenet
variant: torchvision
batch_norm: true
init_checkpoint: microsoft/resnet-50
dataset: imagenet
normalise_input: true

pipeline_splits: [stage2/unit4/relu]
micro_batch_size: 8
gradient_accumulation_count: 2

epochs: 5
optimiser: momentum
abs_learning_rate: 0.01
lr_schedule: cosine
warmup_epochs: 0.5
