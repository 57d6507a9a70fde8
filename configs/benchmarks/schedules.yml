# Every schedule on one small ResNet and two devices: pipestages bench schedules
# A schedule changes time and memory, never results, so the losses should agree to rounding.
defaults:
  config: digits
  set: {micro_batch_size: 16, gradient_accumulation_count: 16}

two-stages:
  description: One stage on each device.
  sweep:
    pipeline_schedule: [Sequential, GPipe, Grouped, Interleaved, ZeroBubble]

four-stages:
  description: Two stages on each device, as [0, 1, 0, 1] under Looped and [0, 1, 1, 0] under ZeroBubbleV.
  set: {pipeline_splits: [stage1/unit1, stage2/unit1, stage3/unit1], shards: 2}
  sweep:
    pipeline_schedule: [Looped, ZeroBubbleV]
