# A team's pixkiln in a Kubernetes cluster. docs/team.md says how to start, upgrade and back it up.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: pixkiln
resources: [team/servers.yaml, worker.yaml]

# Your build of the Dockerfile. Give each build a new tag. Prefect's and MLflow's servers run from
# it too, so their versions always match the workers'.
images:
  - name: registry.example.com/pixkiln
    newName: registry.example.com/pixkiln
    newTag: "1"

# The first two keep their names, so that editing a model interrupts no training.
secretGenerator:
  - name: pixkiln-worker
    options: {disableNameSuffixHash: true}
    envs: [.env]
    literals:
      - PREFECT_API_URL=http://prefect:4200/api
      - MLFLOW_TRACKING_URI=http://mlflow:5000
      - MLFLOW_TRACKING_USERNAME=pixkiln
      - AWS_ENDPOINT_URL=http://s3:9000
      - AWS_DEFAULT_REGION=us-east-1
      - AWS_ACCESS_KEY_ID=pixkiln
configMapGenerator:
  - name: pixkiln-settings
    options: {disableNameSuffixHash: true}
    files: [team/config/pixkiln.toml, team/config/models.toml]
  # This one's name follows its content, so `serve` restarts with a new list of models.
  - name: pixkiln-config
    files: [team/config/pixkiln.toml, team/config/models.toml]
  - name: pixkiln-scripts
    files: [team/start.sh, team/databases.sql]

# The gpu worker trains in its own pod. Remove this if a target or a Kubernetes pool does instead.
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: pixkiln-worker}
      spec:
        template:
          spec:
            containers: [{name: worker, resources: {limits: {nvidia.com/gpu: 1}}}]
