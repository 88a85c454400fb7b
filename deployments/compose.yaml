# A team's pixkiln on one machine. docs/team.md says how to start, upgrade and back it up.
name: pixkiln

x-service: &service
  restart: unless-stopped
  init: true
  logging: {driver: local} # The default never rotates its files.

# Prefect's and MLflow's servers run from the workers' image, so their versions always match.
x-pixkiln: &pixkiln
  <<: *service
  image: pixkiln:team
  pull_policy: never

x-start: &start ./team/start.sh:/opt/team/start.sh:ro
x-config: &config ./team/config:/etc/pixkiln:ro
x-health: &health {interval: 10s, timeout: 10s, start_period: 10m}

x-database: &database
  PGPASSWORD: ${PGPASSWORD:?set it in deployments/.env}
x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_DEFAULT_REGION: us-east-1
  AWS_ACCESS_KEY_ID: pixkiln
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?set it in deployments/.env}
x-mlflow: &mlflow
  MLFLOW_TRACKING_URI: http://mlflow:5000
  MLFLOW_TRACKING_USERNAME: pixkiln
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?set it in deployments/.env}

x-client: &client
  <<: *pixkiln
  env_file: .env
  environment: &client-variables
    <<: [*s3, *mlflow]
    PREFECT_API_URL: http://prefect:4200/api
    PIXKILN_CONFIG: /etc/pixkiln/pixkiln.toml
  volumes: [*start, *config, "home:/var/lib/pixkiln", "${PIXKILN_DATA:-/srv/pixkiln}:/data"]

# A worker's name has its host name. With a fixed one, it finds the runs that died with it.
x-worker: &worker
  <<: *client
  hostname: team
  shm_size: 8gb
  stop_grace_period: 1m # Jobs save a checkpoint.
  depends_on:
    register: {condition: service_completed_successfully}

services:
  postgres:
    <<: *service
    image: postgres:18-trixie # Another major version cannot open the volume.
    environment:
      POSTGRES_USER: pixkiln
      POSTGRES_PASSWORD: ${PGPASSWORD:?set it in deployments/.env}
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256
    volumes:
      - postgres:/var/lib/postgresql
      - ./team/databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    shm_size: 256mb
    stop_grace_period: 1m
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, postgres, --port, "5432", --username, pixkiln]

  storage:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    entrypoint: [sh, /opt/team/start.sh, storage]
    environment: *s3
    volumes: [*start, "storage:/var/lib/storage", "s3-socket:/run/s3"]
    network_mode: none
    stop_grace_period: 1m

  s3:
    <<: *pixkiln
    build: {context: .., dockerfile: deployments/Dockerfile} # For all the services.
    command: [sh, /opt/team/start.sh, s3]
    volumes: [*start, "s3-socket:/run/s3"]
    ports: ["${PIXKILN_LISTEN:-127.0.0.1}:9000:9000"]
    depends_on: [storage]
    healthcheck:
      <<: *health
      test: [CMD, curl, --silent, --fail, "http://s3:9000/healthz"]

  prefect:
    <<: *pixkiln
    command: [sh, /opt/team/start.sh, prefect]
    environment:
      <<: *database
      PREFECT_API_AUTH_STRING: ${PREFECT_API_AUTH_STRING:?set it in deployments/.env}
      PREFECT_UI_URL: ${PREFECT_UI_URL:-http://localhost:4200}
    volumes: [*start]
    ports: ["${PIXKILN_LISTEN:-127.0.0.1}:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, curl, --silent, --fail, "http://prefect:4200/api/health"]

  mlflow:
    <<: *pixkiln
    command: [sh, /opt/team/start.sh, mlflow]
    environment:
      <<: [*database, *s3, *mlflow]
      PIXKILN_MLFLOW_UI_URL: ${PIXKILN_MLFLOW_UI_URL:-}
    volumes: [*start]
    ports: ["${PIXKILN_LISTEN:-127.0.0.1}:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, curl, --silent, --fail, "http://mlflow:5000/health"]

  register:
    <<: *client
    command: [sh, /opt/team/start.sh, register]
    restart: "no"
    depends_on:
      s3: {condition: service_healthy}
      prefect: {condition: service_healthy}
      mlflow: {condition: service_healthy}

  gpu:
    <<: *worker
    command: [pixkiln, worker, gpu]
    runtime: ${PIXKILN_GPU_RUNTIME:-nvidia}
    environment: {<<: *client-variables, NVIDIA_VISIBLE_DEVICES: all}

  cpu:
    <<: *worker
    command: [pixkiln, worker, cpu, --limit, "1"] # One prediction uses the whole machine.

  promote:
    <<: *worker
    command: [pixkiln, worker, promote] # So a rollback does not wait for that prediction.

  serve:
    <<: *pixkiln
    command: [pixkiln, serve, --models, /etc/pixkiln/models.toml, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: [*s3, *mlflow]
      PIXKILN_CONFIG: /etc/pixkiln/pixkiln.toml
      PIXKILN_SERVE_TOKEN: ${PIXKILN_SERVE_TOKEN:?set it in deployments/.env}
    volumes: [*config, "serve:/var/lib/pixkiln"] # It can start from this cache while MLflow is down.
    ports: ["${PIXKILN_LISTEN:-127.0.0.1}:8000:8000"]
    stop_grace_period: 30s

volumes:
  postgres:
  storage:
  s3-socket:
  home:
  serve:
