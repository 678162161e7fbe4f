# The paper's settings for RCV1-V2.
base: wos
method:
  threshold: 0.005
