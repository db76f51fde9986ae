# The operator. Build it from the repository's root:
#
#   docker build -f operator/Dockerfile -t drawbar-operator .

# Any image with Python 3.11 or newer, and pip.
ARG BASE=docker.io/library/python:3.12-slim
# An image built earlier with `--target dependencies`, for builders that keep no layer cache.
ARG DEPENDENCIES=dependencies

# To build with no index: --build-context wheels=FOLDER --build-arg PIP_NO_INDEX=1
FROM scratch AS wheels
COPY pyproject.toml /

# A wheel with no code in it. Its bytes change only with the project's metadata, and so does the next stage.
FROM ${BASE} AS metadata
ARG PIP_NO_INDEX
COPY pyproject.toml /project/
RUN --mount=type=bind,from=wheels,target=/wheels \
    touch /project/README.md && python -m pip wheel --no-deps --find-links /wheels -w /metadata /project

FROM ${BASE} AS dependencies
ARG PIP_NO_INDEX
RUN --mount=type=bind,from=wheels,target=/wheels \
    --mount=type=bind,from=metadata,source=/metadata,target=/metadata \
    python -m pip install --no-cache-dir --find-links /wheels "$(echo /metadata/*.whl)[operator]" \
    && rm "$(command -v drawbar)" "$(command -v kubectl-drawbar)" \
    && echo /opt/drawbar >"$(python -c 'import site; print(site.getsitepackages()[0])')/drawbar.pth" \
    && echo drawbar:x:65532:65532::/tmp:/bin/sh >>/etc/passwd && echo drawbar:x:65532: >>/etc/group \
    && python -c "import aiohttp, kopf, kubernetes, prometheus_client, pydantic"

FROM ${DEPENDENCIES}
COPY crds/drawbar_api /opt/drawbar/drawbar_api
COPY operator/drawbar_operator /opt/drawbar/drawbar_operator
RUN python -m compileall -q /opt/drawbar && chmod -R a+rX /opt/drawbar \
    && python -c "import drawbar_api, drawbar_operator"
ENV HOME=/tmp USER=drawbar PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["python", "-m", "drawbar_operator"]
