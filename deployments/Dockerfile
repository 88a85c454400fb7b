# The image for a team's servers and workers, and for the pods of a Kubernetes target.
# Build it from the repository's root:
#   docker build --file deployments/Dockerfile --tag pixkiln .
FROM registry.k8s.io/kubectl:v1.34.3 AS kubectl

# torch's wheels bring their own CUDA libraries. torch.compile needs the C compiler.
FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends curl g++ openssh-client socat \
    && rm -rf /var/lib/apt/lists/*
COPY --from=kubectl /bin/kubectl /usr/local/bin/kubectl
# These versions' wheels are for CUDA 12.8. Later ones are for CUDA 13, which needs driver 580.
ARG TORCH_VERSION=2.10.0
ARG TORCHVISION_VERSION=0.25.0
# The servers migrate their databases when they start, so a rebuild must not change these by itself.
ARG PREFECT_VERSION=3.10.0
ARG MLFLOW_VERSION=3.19.0
RUN --mount=type=bind,target=/source pip install --no-cache-dir '/source[pools,team,timm,wandb]' \
    "torch==$TORCH_VERSION" "torchvision==$TORCHVISION_VERSION" \
    "prefect==$PREFECT_VERSION" "mlflow==$MLFLOW_VERSION"

# GKE mounts NVIDIA's driver in /usr/local/nvidia, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PIXKILN_HOME=/var/lib/pixkiln
ENV HF_HOME=/var/lib/pixkiln/cache/huggingface TORCH_HOME=/var/lib/pixkiln/cache/torch
CMD ["pixkiln", "worker", "gpu"]
