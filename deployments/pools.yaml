# The base job templates of Prefect's Docker and Kubernetes work pools, for `deploy --pool-type`.
# pools.py sets the defaults of `image`, the GPUs and the shared memory. Each run gets a new
# container, so the home is on a volume: without it, no job could resume.

docker:
  job_configuration:
    image: "{{ image }}"
    env: "{{ env }}"
    volumes: "{{ volumes }}"
    network_mode: host # The servers then have the same addresses as for the worker.
    auto_remove: true
    container_create_kwargs:
      init: true
      device_requests: "{{ device_requests }}"
      shm_size: "{{ shared_memory }}"
  variables:
    type: object
    title: pixkiln
    properties:
      image: {type: string, title: Image}
      device_requests: {type: array, title: GPUs, items: {type: object}}
      shared_memory: {type: string, title: Shared memory}
      volumes:
        type: array
        title: Volumes
        items: {type: string}
        # The locks that keep two jobs off one GPU are in /tmp.
        default: ["pixkiln-home:/var/lib/pixkiln", "pixkiln-tmp:/tmp"]
      env:
        type: object
        title: Environment variables
        # The worker fills these in from its own environment, so the server stores no secret.
        default:
          MLFLOW_TRACKING_URI: "{{ $MLFLOW_TRACKING_URI }}"
          MLFLOW_TRACKING_USERNAME: "{{ $MLFLOW_TRACKING_USERNAME }}"
          MLFLOW_TRACKING_PASSWORD: "{{ $MLFLOW_TRACKING_PASSWORD }}"
          AWS_ENDPOINT_URL: "{{ $AWS_ENDPOINT_URL }}"
          AWS_ACCESS_KEY_ID: "{{ $AWS_ACCESS_KEY_ID }}"
          AWS_SECRET_ACCESS_KEY: "{{ $AWS_SECRET_ACCESS_KEY }}"

# The account, the Secret, the claim and the ConfigMap are those of worker.yaml.
kubernetes:
  job_configuration:
    env: "{{ env }}"
    namespace: "{{ $POD_NAMESPACE }}" # The worker's own.
    job_manifest:
      apiVersion: batch/v1
      kind: Job
      metadata: {labels: {}, annotations: {}}
      spec:
        backoffLimit: 0 # Prefect then schedules an evicted run again.
        ttlSecondsAfterFinished: 86400
        template:
          spec:
            parallelism: 1 # Prefect requires these two here.
            completions: 1
            restartPolicy: Never
            serviceAccountName: pixkiln-worker
            enableServiceLinks: false
            containers:
              - name: prefect-job
                image: "{{ image }}"
                envFrom: [{secretRef: {name: pixkiln-worker}}]
                env: [{name: PIXKILN_CONFIG, value: /etc/pixkiln/pixkiln.toml}]
                resources:
                  requests: {cpu: "{{ cpu_request }}", memory: "{{ memory_request }}"}
                  limits: {nvidia.com/gpu: "{{ gpus }}"}
                volumeMounts:
                  - {name: home, mountPath: /var/lib/pixkiln}
                  - {name: settings, mountPath: /etc/pixkiln}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: home, persistentVolumeClaim: {claimName: pixkiln-home}}
              - {name: settings, configMap: {name: pixkiln-settings}}
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: "{{ shared_memory }}"}}
  variables:
    type: object
    title: pixkiln
    properties:
      image: {type: string, title: Image}
      gpus: {type: integer, title: GPUs, minimum: 0}
      shared_memory: {type: string, title: Shared memory}
      cpu_request: {type: string, title: CPU request, default: "2"}
      memory_request: {type: string, title: Memory request, default: 8Gi}
      env: {type: object, title: Environment variables}
      # The server refuses a placeholder that is not listed here, even one from the environment.
      $POD_NAMESPACE: {type: string, title: Namespace, description: Always the worker's own.}
