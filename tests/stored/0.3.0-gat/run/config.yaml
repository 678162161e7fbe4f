data: memory://stored/dataset
out: memory://stored/run
taxonomy: null
init_from: null
source:
  text: null
  labels: null
  id: null
  split: null
  separator: null
  delimiter: null
  encoding: null
  trim: true
  skip_to: null
  dev_share: 0.1
  test_share: 0.1
model:
  encoder: memory://stored/encoder
  max_tokens: 24
  pooling: attention
  dropout: 0.0
  attention_dropout: false
method:
  loss: zlpr
  positives: guided
  view: compact
  graph: gat
  names: true
  spatial: true
  edges: true
  threshold: 0.02
  keep_share: 0.1
  view_weight: 0.25
  swap_weight: null
  name_share: 0.5
  contrast_weight: 0.1
  temperature: 0.1
  gumbel_temperature: 1.0
train:
  batch_size: 24
  micro_batch_size: null
  head_start: false
  learning_rate: 0.003
  boost: 10.0
  head_learning_rate: 0.01
  warmup_steps: 0
  decay: false
  max_epochs: 100
  max_steps: 40
  eval_every: 1000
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
