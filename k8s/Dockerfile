# From the project's root:
#   docker build -f k8s/Dockerfile -t clickrank:cuda .
#   docker build -f k8s/Dockerfile -t clickrank:cpu --build-arg EXTRA=cpu .
#   docker build -f k8s/Dockerfile -t clickrank:score --build-arg EXTRA= .
# To read tables, add their extras: EXTRA=cuda,delta,iceberg.
# Torch's wheels carry the CUDA libraries, so the node needs only the driver.
FROM python:3.11-slim

ARG EXTRA=cuda
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0 NUMBA_CACHE_DIR=/tmp/numba
# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY clickrank /src/clickrank
COPY jobs /src/jobs
COPY models /src/models
COPY pipeline /src/pipeline
RUN pip install "/src${EXTRA:+[$EXTRA]}" \
    && case "$EXTRA" in *cpu*) pip install --no-deps torchrec;; esac

# With this file in its home, Ray does not ask the clouds' metadata addresses where it runs.
RUN useradd --create-home --uid 1000 clickrank \
    && echo '{}' > /home/clickrank/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/clickrank
CMD ["clickrank", "--help"]
