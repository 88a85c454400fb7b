# Runs the gpu pool's worker inside a Kubernetes cluster. docs/kubernetes.md lists the objects that
# you must create first.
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
    verbs: [create, delete, get, list, patch]
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create, delete, get, patch]
  - apiGroups: [""]
    resources: [events, pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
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
  accessModes: [ReadWriteOnce]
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
      containers:
        - name: worker
          image: registry.example.com/pixkiln:0.2
          env: [{name: PIXKILN_CONFIG, value: /etc/pixkiln/pixkiln.toml}]
          envFrom: [{secretRef: {name: pixkiln-worker}}]
          resources: {requests: {cpu: "2", memory: 8Gi}}
          volumeMounts:
            - {name: home, mountPath: /var/lib/pixkiln}
            - {name: settings, mountPath: /etc/pixkiln}
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: pixkiln-home}}
        - {name: settings, configMap: {name: pixkiln-settings}}
