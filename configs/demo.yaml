# Short texts and a small encoder, sized for a few minutes on two CPU cores.
model:
  encoder: sentence-transformers/all-MiniLM-L6-v2
  max_tokens: 64
train:
  batch_size: 64
  max_epochs: 2
cluster:
  address: local
