toy: {model: "tests.run.toy:Toy", validation: no, dynamic_scale: yes}
frozen: {model: "tests.stored.frozen:Frozen", validation: no}
planned: {model: "tests.planner.model:Lopsided", pipeline_splits: auto, num_train_steps: 6, gradient_accumulation_count: 4, validation: no}
resnet: {model: resnet, model_size: 8, dataset: digits, pipeline_splits: [stage2/unit1], micro_batch_size: 4,
         gradient_accumulation_count: 2, num_train_steps: 6, optimiser: SGD, abs_learning_rate: 0.01, validation: no}
bert: {model: bert, task: pretraining, generated_data: yes, hidden_size: 8, num_hidden_layers: 1, num_attention_heads: 2,
       intermediate_size: 16, vocab_size: 128, seq_length: 16, max_position_embeddings: 16, max_predictions_per_seq: 2,
       pipeline_stages: [[emb, pos], [hid, mlm, nsp]], device_mapping: [0, 1], micro_batch_size: 2,
       gradient_accumulation_count: 2, num_train_steps: 6, optimizer: adamw, base_learning_rate: 0.002, validation: no}
bottleneck: {model: resnet, model_size: 11, dataset: digits, pipeline_splits: [stage2/unit1], micro_batch_size: 4,
             gradient_accumulation_count: 2, num_train_steps: 18, device_iterations: 3, optimiser: LARS,
             abs_learning_rate: 1, warmup_epochs: 0, lr_schedule: cosine, validation: no}
