# Every schedule on one small ResNet: pipestages bench schedules
# A schedule changes time and memory, never results, so the losses should agree to rounding.
defaults:
  config: digits
  set: {micro_batch_size: 16, gradient_accumulation_count: 16}

two-stages:
  sweep:
    pipeline_schedule: [Sequential, GPipe, Grouped, Interleaved]
