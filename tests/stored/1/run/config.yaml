data: memory://stored/dataset
out: memory://stored/run
taxonomy: null
source:
  separator: null
  dev_share: 0.1
  test_share: 0.1
model:
  encoder: memory://stored/encoder
  max_tokens: 24
  dropout: null
method:
  loss: zlpr
  positives: guided
  view: compact
  graph: graphormer
  names: true
  spatial: true
  edges: true
  threshold: 0.02
  keep_share: 0.25
  contrast_weight: 0.3
  temperature: 0.1
  gumbel_temperature: 1.0
train:
  batch_size: 48
  micro_batch_size: null
  head_start: true
  learning_rate: 0.01
  head_learning_rate: 0.002
  warmup_steps: 0
  decay: false
  max_epochs: 100
  max_steps: 40
  eval_every: 40
  patience: 6
  seed: 0
  checkpoint_every: null
  checkpoint_minutes: 10.0
cluster:
  workers: 1
  min_workers: null
  wait_seconds: 300.0
  zero_stage: 1
  address: null
  device: cpu
speed:
  precision: auto
  kernels: null
  flash: true
  compile: true
  cuda_graphs: true
tracking:
  tensorboard: false
  wandb: null
