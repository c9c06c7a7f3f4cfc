# Builds a venv for MLflow's server, which pins an older pyarrow. Sourced by .ci/run, from the root.

mlflow_venv="$PWD/build/mlflow-server"
export GATHERLESS_MLFLOW_PYTHON="$mlflow_venv/bin/python"

# This also compiles the modules that the server needs, and only those, so that it starts sooner.
import_mlflow_server() {
    MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= PYTHONDONTWRITEBYTECODE= \
        "$GATHERLESS_MLFLOW_PYTHON" -c "import mlflow.cli, mlflow.server.fastapi_app"
}

if ! import_mlflow_server 2>/dev/null; then
    python3 -m venv --clear "$mlflow_venv"
    "$mlflow_venv/bin/pip" install --quiet --no-compile mlflow==3.18.2
    import_mlflow_server
fi
