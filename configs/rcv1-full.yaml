# For training on all 800,000 RCV1 documents, on 8 to 64 GPUs. These settings are an untested starting point.
model:
  encoder: google-bert/bert-base-uncased
  max_tokens: 512
train:
  batch_size: 1024
  max_epochs: 5
  eval_every: 250
source:
  dev_share: 0.02
  test_share: 0.05
