# The paper's settings for the New York Times corpus.
base: wos
method:
  threshold: 0.005
  contrast_weight: 0.3
