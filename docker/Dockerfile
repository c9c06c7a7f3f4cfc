# The default target is the aggregator. `--target job` is an example evaluation job.
# The base needs a shell and Python 3.10 or newer, with venv.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS install
# For a private package index. Neither setting reaches the final images.
ARG PIP_INDEX_URL
COPY . /source
RUN --mount=type=secret,id=pip_cert set -eu; \
    if [ -s /run/secrets/pip_cert ]; then export PIP_CERT=/run/secrets/pip_cert; fi; \
    python3 -m venv /opt/gatherless; \
    /opt/gatherless/bin/pip install --quiet --no-cache-dir /source; \
    cd /opt/gatherless/lib/python3*/site-packages; \
    rm -rf pandas/tests pyarrow/tests pyarrow/include

FROM install AS install-job
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG TORCH=torch
RUN --mount=type=secret,id=pip_cert set -eu; \
    if [ -s /run/secrets/pip_cert ]; then export PIP_CERT=/run/secrets/pip_cert; fi; \
    /opt/gatherless/bin/pip install --quiet --no-cache-dir "${TORCH}" "/source[demo]"

# One user for both images, because the aggregator publishes into folders that the job made.
# A new named volume takes its owner from /evals.
FROM ${BASE_IMAGE} AS runtime
RUN mkdir /evals && chown 1000:1000 /evals
ENV PATH=/opt/gatherless/bin:/usr/local/bin:/usr/bin:/bin
USER 1000:1000
WORKDIR /evals

FROM runtime AS job
COPY --from=install-job /opt/gatherless /opt/gatherless
COPY examples /opt/examples
# torch asks for the user's name, and /etc/passwd has none.
ENV USER=gatherless OMP_NUM_THREADS=1

FROM runtime AS aggregator
COPY --from=install /opt/gatherless /opt/gatherless
# No shell in between, so that SIGTERM reaches the daemon.
ENTRYPOINT ["aggregator"]
CMD ["watch", "/evals"]
