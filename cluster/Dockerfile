# From the repository's root: docker build -f cluster/Dockerfile -t hgclr-dist .
# torch's wheel includes CUDA's libraries, so a node needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim-bookworm

# Triton needs a C compiler, KubeRay's probes need wget, and Ray's launcher needs rsync and ssh.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential libibverbs1 ibverbs-providers openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY configs /source/configs
COPY kernels /source/kernels
COPY hgclr_dist /source/hgclr_dist
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[s3,gcs]'

RUN useradd --create-home --uid 1000 hgclr
USER 1000
WORKDIR /home/hgclr
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
