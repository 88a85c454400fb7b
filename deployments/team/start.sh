#!/bin/sh
# Starts one of a team's servers, for compose.yaml and for servers.yaml alike.
# No password is put in a URL or on a command line, so none needs escaping. An empty one would
# leave a server open, so each is checked here.
set -eu
server=$1
shift
export DO_NOT_TRACK=1

case $server in
prefect)
  # With other characters than ASCII's, Prefect would answer each request with status 500.
  if ! printenv PREFECT_API_AUTH_STRING | LC_ALL=C grep -Eqx '[ -~]+:[ -~]+'; then
    echo "Set PREFECT_API_AUTH_STRING to USER:PASSWORD, in ASCII characters." >&2
    exit 1
  fi
  export PREFECT_SERVER_API_AUTH_STRING="$PREFECT_API_AUTH_STRING"
  export PREFECT_SERVER_DATABASE_CONNECTION_URL=postgresql+asyncpg://pixkiln@postgres:5432/prefect
  export PREFECT_SERVER_UI_API_URL=/api
  export PREFECT_SERVER_ANALYTICS_ENABLED=false PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT=false
  # It migrates its database by itself.
  exec prefect server start --host 0.0.0.0 --port 4200 "$@"
  ;;

mlflow)
  export MLFLOW_AUTH_ADMIN_PASSWORD="${MLFLOW_TRACKING_PASSWORD:?Set it to a password.}"
  # The table of users is made anew at each start, or else MLflow would keep its first password.
  # Without the cache, each request would hash the password, and `serve` asks every second.
  users=$(mktemp -d)
  cat >"$users/auth.ini" <<END
[mlflow]
database_uri = sqlite:///$users/users.db
admin_username = pixkiln
default_permission = NO_PERMISSIONS
auth_cache_ttl_seconds = 600
END
  MLFLOW_FLASK_SERVER_SECRET_KEY=$(python -c 'import secrets; print(secrets.token_hex())')
  export MLFLOW_FLASK_SERVER_SECRET_KEY MLFLOW_AUTH_CONFIG_PATH="$users/auth.ini"
  export MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false MLFLOW_DISABLE_TELEMETRY=true
  export MLFLOW_MODEL_CATALOG_URI=

  database=postgresql+psycopg://pixkiln@postgres:5432/mlflow
  page=${PIXKILN_MLFLOW_UI_URL:-http://localhost:5000}
  host=${page#*://}
  host=${host%%/*}
  mlflow db upgrade "$database"
  exec mlflow server --app-name basic-auth --host 0.0.0.0 --port 5000 --workers 1 \
    --uvicorn-opts=--no-access-log --backend-store-uri "$database" \
    --no-serve-artifacts --default-artifact-root s3://pixkiln/mlflow \
    --allowed-hosts "mlflow:5000,localhost:*,127.0.0.1:*,$host" \
    --cors-allowed-origins "${page%%://*}://$host" "$@"
  ;;

storage)
  : "${AWS_ACCESS_KEY_ID:?}" "${AWS_SECRET_ACCESS_KEY:?Set it to a password.}"
  # Only the S3 port of SeaweedFS asks for a password, and it cannot be opened without another that
  # does not. So all stay on loopback, and the case below passes S3 on from a socket file.
  exec weed server -dir=/var/lib/storage -ip=127.0.0.1 -volume.max=0 \
    -master.volumeSizeLimitMB=1024 -s3 -s3.port.iceberg=0 -s3.localSocket=/run/s3/socket "$@"
  ;;

s3)
  exec socat TCP4-LISTEN:9000,bind=0.0.0.0,fork,reuseaddr,nodelay,backlog=256 \
    UNIX-CONNECT:/run/s3/socket
  ;;

register)
  python - <<END
import boto3

s3 = boto3.client("s3")
if "pixkiln" not in (bucket["Name"] for bucket in s3.list_buckets()["Buckets"]):
    s3.create_bucket(Bucket="pixkiln")
END
  exec pixkiln deploy --models /etc/pixkiln/models.toml "$@"
  ;;

*) echo "There is no server $server." >&2 && exit 1 ;;
esac
