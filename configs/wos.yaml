# The paper's settings for Web of Science (Wang et al., ACL 2022), with the warmup steps of its authors' code.
model:
  encoder: google-bert/bert-base-uncased
  max_tokens: 512
  pooling: first
  attention_dropout: true
method:
  loss: bce
  view: paper
  threshold: 0.02
  view_weight: 1
  swap_weight: 0
  name_share: 0
  contrast_weight: 0.1
  temperature: 1.0
train:
  batch_size: 12
  head_start: false
  learning_rate: 3.0e-5
  boost: 1
  head_learning_rate: 3.0e-5
  warmup_steps: 2000
  decay: false
  max_epochs: 1000
  patience: 6
