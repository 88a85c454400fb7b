# The workers, inside a Kubernetes cluster. kustomization.yaml adds the servers. To use your own
# instead, first create the objects that docs/cloud.md lists.
apiVersion: v1
kind: ServiceAccount
metadata: {name: pixkiln-worker}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: pixkiln-worker}
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, patch, watch]
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create, delete, get, patch]
  - apiGroups: [""]
    resources: [events, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pixkiln-worker}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pixkiln-worker}
subjects: [{kind: ServiceAccount, name: pixkiln-worker}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: pixkiln-home}
spec:
  accessModes: [ReadWriteOnce] # A Kubernetes work pool needs ReadWriteMany.
  resources: {requests: {storage: 200Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: pixkiln-worker}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app: pixkiln-worker}}
  template:
    metadata: {labels: {app: pixkiln-worker}}
    spec:
      serviceAccountName: pixkiln-worker
      # A worker's name has its host name. With a fixed one, it finds the runs that died with it.
      hostname: pixkiln-worker
      terminationGracePeriodSeconds: 60 # Jobs save a checkpoint.
      enableServiceLinks: false
      containers:
        - name: worker
          image: &image registry.example.com/pixkiln:0.3
          command: [pixkiln, worker, gpu]
          resources: {requests: {cpu: "2", memory: 8Gi}}
          envFrom: &secrets [{secretRef: {name: pixkiln-worker}}]
          env: &variables
            - {name: PIXKILN_CONFIG, value: /etc/pixkiln/pixkiln.toml}
            # The others are for a Kubernetes work pool.
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: $(POD_NAMESPACE)}
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME
              value: pixkiln-worker
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY
              value: PREFECT_API_AUTH_STRING
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_NAME
              value: pixkiln-worker
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_KEY_SECRET_KEY
              value: PREFECT_API_KEY
          volumeMounts: &mounts
            - {name: home, mountPath: /var/lib/pixkiln}
            - {name: settings, mountPath: /etc/pixkiln}
            - {name: shm, mountPath: /dev/shm}
        - name: cpu
          image: *image
          command: [pixkiln, worker, cpu, --limit, "1"] # One prediction uses all its cores.
          resources: {requests: {cpu: "1", memory: 4Gi}}
          envFrom: *secrets
          env: *variables
          volumeMounts: *mounts
        - name: promote
          image: *image
          command: [pixkiln, worker, promote] # So a rollback does not wait for that prediction.
          resources: {requests: {cpu: 100m, memory: 1Gi}}
          envFrom: *secrets
          env: *variables
          volumeMounts: *mounts
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: pixkiln-home}}
        - {name: settings, configMap: {name: pixkiln-settings}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
