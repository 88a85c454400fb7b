# The servers of compose.yaml, for kustomization.yaml. No Service is open outside the cluster.
# Recreate keeps two versions of a server from using one database. Service links are off, because
# they set variables such as MLFLOW_PORT.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: postgres}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: postgres}
spec: {selector: {app: postgres}, ports: [{port: 5432}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: postgres}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: postgres}}
  template:
    metadata: {labels: {app: postgres}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: postgres
          image: postgres:18-trixie # Another major version cannot open the volume.
          env:
            - {name: POSTGRES_USER, value: pixkiln}
            - {name: POSTGRES_INITDB_ARGS, value: --auth-host=scram-sha-256}
            - name: POSTGRES_PASSWORD
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: PGPASSWORD}}
          resources: {requests: {cpu: 250m, memory: 512Mi}}
          readinessProbe: {exec: {command: [pg_isready, --host, 127.0.0.1, --username, pixkiln]}}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql}
            - {name: scripts, mountPath: /docker-entrypoint-initdb.d}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: postgres}}
        - name: scripts
          configMap: {name: pixkiln-scripts, items: [{key: databases.sql, path: databases.sql}]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: storage}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 200Gi}}
---
apiVersion: v1
kind: Service
metadata: {name: s3}
spec: {selector: {app: s3}, ports: [{port: 9000}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: s3}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: s3}}
  template:
    metadata: {labels: {app: s3}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: storage
          image: chrislusf/seaweedfs:4.18
          command: [sh, /opt/team/start.sh, storage]
          env:
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: AWS_ACCESS_KEY_ID}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: AWS_SECRET_ACCESS_KEY}}
          resources: {requests: {cpu: 250m, memory: 1Gi}}
          volumeMounts:
            - {name: scripts, mountPath: /opt/team}
            - {name: socket, mountPath: /run/s3}
            - {name: data, mountPath: /var/lib/storage}
        - name: s3
          image: registry.example.com/pixkiln
          command: [sh, /opt/team/start.sh, s3]
          readinessProbe: {httpGet: {port: 9000, path: /healthz}, timeoutSeconds: 10}
          volumeMounts:
            - {name: scripts, mountPath: /opt/team}
            - {name: socket, mountPath: /run/s3}
      volumes:
        - {name: scripts, configMap: {name: pixkiln-scripts}}
        - {name: socket, emptyDir: {}}
        - {name: data, persistentVolumeClaim: {claimName: storage}}
---
apiVersion: v1
kind: Service
metadata: {name: prefect}
spec: {selector: {app: prefect}, ports: [{port: 4200}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefect}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: prefect}}
  template:
    metadata: {labels: {app: prefect}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: prefect
          image: registry.example.com/pixkiln
          command: [sh, /opt/team/start.sh, prefect]
          env:
            - name: PGPASSWORD
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: PGPASSWORD}}
            - name: PREFECT_API_AUTH_STRING
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: PREFECT_API_AUTH_STRING}}
            - name: PREFECT_UI_URL
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: PREFECT_UI_URL, optional: true}}
          resources: {requests: {cpu: 500m, memory: 1Gi}}
          readinessProbe: {httpGet: {port: 4200, path: /api/health}, timeoutSeconds: 10}
          volumeMounts: [{name: scripts, mountPath: /opt/team}]
      volumes: [{name: scripts, configMap: {name: pixkiln-scripts}}]
---
apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec: {selector: {app: mlflow}, ports: [{port: 5000}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  strategy: {type: Recreate}
  selector: {matchLabels: {app: mlflow}}
  template:
    metadata: {labels: {app: mlflow}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: mlflow
          image: registry.example.com/pixkiln
          command: [sh, /opt/team/start.sh, mlflow]
          envFrom: [{secretRef: {name: pixkiln-worker}}]
          resources: {requests: {cpu: 250m, memory: 1Gi}}
          readinessProbe: {httpGet: {port: 5000, path: /health}, timeoutSeconds: 10}
          volumeMounts: [{name: scripts, mountPath: /opt/team}]
      volumes: [{name: scripts, configMap: {name: pixkiln-scripts}}]
---
apiVersion: v1
kind: Service
metadata: {name: serve}
spec: {selector: {app: serve}, ports: [{port: 8000}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: serve}
spec:
  selector: {matchLabels: {app: serve}}
  template:
    metadata: {labels: {app: serve}}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: serve
          image: registry.example.com/pixkiln
          command:
            [pixkiln, serve, --models, /etc/pixkiln/models.toml, --host, 0.0.0.0, --port, "8000"]
          env:
            - {name: PIXKILN_CONFIG, value: /etc/pixkiln/pixkiln.toml}
            - name: PIXKILN_SERVE_TOKEN
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: PIXKILN_SERVE_TOKEN}}
            - name: MLFLOW_TRACKING_URI
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: MLFLOW_TRACKING_URI}}
            - name: MLFLOW_TRACKING_USERNAME
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: MLFLOW_TRACKING_USERNAME}}
            - name: MLFLOW_TRACKING_PASSWORD
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: MLFLOW_TRACKING_PASSWORD}}
            - name: AWS_ENDPOINT_URL
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: AWS_ENDPOINT_URL}}
            - name: AWS_DEFAULT_REGION
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: AWS_DEFAULT_REGION}}
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: AWS_ACCESS_KEY_ID}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: pixkiln-worker, key: AWS_SECRET_ACCESS_KEY}}
          resources: {requests: {cpu: "1", memory: 2Gi}}
          # It listens once its models are loaded. /health would fail until the first is trained.
          readinessProbe: {tcpSocket: {port: 8000}}
          volumeMounts:
            - {name: config, mountPath: /etc/pixkiln}
            - {name: cache, mountPath: /var/lib/pixkiln}
      volumes:
        - {name: config, configMap: {name: pixkiln-config}}
        - {name: cache, emptyDir: {}}
---
# A Job cannot be changed, so delete this one before each apply.
apiVersion: batch/v1
kind: Job
metadata: {name: register}
spec:
  backoffLimit: 10 # It fails until the servers answer.
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: register
          image: registry.example.com/pixkiln
          command: [sh, /opt/team/start.sh, register]
          env: [{name: PIXKILN_CONFIG, value: /etc/pixkiln/pixkiln.toml}]
          envFrom: [{secretRef: {name: pixkiln-worker}}]
          volumeMounts:
            - {name: scripts, mountPath: /opt/team}
            - {name: config, mountPath: /etc/pixkiln}
      volumes:
        - {name: scripts, configMap: {name: pixkiln-scripts}}
        - {name: config, configMap: {name: pixkiln-config}}
