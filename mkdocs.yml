site_name: pipestages
site_description: Pipeline-parallel training for TensorFlow 1-style graphs
use_directory_urls: false  # so that the site also works from the disk
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from another host
hooks:
  - scripts/site_links.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  /repository/

nav:
  - index.md
  - Start:
      - Overview: repository/README.md
      - tutorial.md
      - glossary.md
  - Pipelines:
      - pipeline(): pipeline.md
      - kernels.md
      - stage-builder.md
      - split-points.md
      - eager.md
      - keras.md
      - planner.md
      - optimisation.md
      - precision.md
      - estimators.md
  - Runs:
      - command-line.md
      - checkpoints.md
      - cluster.md
      - own-model.md
      - pipestages bench: bench.md
  - Models:
      - resnet.md
      - bert.md
      - bert-data.md
  - IPUs:
      - ipu.md
      - migration.md
  - Reference:
      - config-keys.md
      - reference/index.md
      - pipestages: reference/pipestages.md
      - pipestages.optim: reference/pipestages.optim.md
      - pipestages.schedule: reference/pipestages.schedule.md
      - pipestages.compose: reference/pipestages.compose.md
      - pipestages.compose.keras: reference/pipestages.compose.keras.md
      - pipestages.run: reference/pipestages.run.md
      - estimators: reference/estimators.md
      - resnet: reference/resnet.md
      - bert: reference/bert.md
      - bert.data: reference/bert.data.md
      - ipu_compat: reference/ipu_compat.md
  - Project:
      - performance.md
      - architecture.md
      - repository/CONTRIBUTING.md
      - repository/CHANGELOG.md
