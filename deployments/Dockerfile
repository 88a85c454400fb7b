# The image for the pods of a Kubernetes target, and for a worker inside the cluster.
# Build it from the repository's root:
#   docker build --file deployments/Dockerfile --tag pixkiln .
FROM registry.k8s.io/kubectl:v1.34.3 AS kubectl

# torch's wheels bring their own CUDA libraries. torch.compile needs the C compiler.
FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client \
    && rm -rf /var/lib/apt/lists/*
COPY --from=kubectl /bin/kubectl /usr/local/bin/kubectl
RUN --mount=type=bind,target=/source pip install --no-cache-dir '/source[timm,wandb]'

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PIXKILN_HOME=/var/lib/pixkiln
CMD ["prefect", "worker", "start", "--pool", "gpu", "--type", "process", "--install-policy", "never"]
