# The agent, the built-in trainer and the node probe. Build it from the repository's root.
#
# For NVIDIA GPUs, with kvikio (the CUDA libraries come with torch's wheels):
#
#   docker build -f trainer-image/Dockerfile -t drawbar-trainer .
#
# For CPUs:
#
#   docker build -f trainer-image/Dockerfile -t drawbar-trainer:cpu --build-arg EXTRAS=train,probe \
#     --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu --build-arg SYSTEM_PACKAGES= .

# Any Debian or Ubuntu image with Python 3.11 or newer, and pip.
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
# A compiler for torch.compile, and the RDMA libraries that NCCL and cuFile look for.
ARG SYSTEM_PACKAGES="g++ ibverbs-providers libnuma1 librdmacm1"
RUN if [ -n "${SYSTEM_PACKAGES}" ]; then \
      apt-get update && apt-get install -y --no-install-recommends ${SYSTEM_PACKAGES} \
      && rm -rf /var/lib/apt/lists/*; \
    fi
ARG PIP_NO_INDEX
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX
ARG EXTRAS=train,probe,gds-cu13
# More Python packages, such as "accelerate lightning".
ARG PACKAGES
RUN --mount=type=bind,from=wheels,target=/wheels \
    --mount=type=bind,from=metadata,source=/metadata,target=/metadata \
    python -m pip install --no-cache-dir --find-links /wheels ${TORCH_INDEX:+--index-url "${TORCH_INDEX}"} "${TORCH}" \
    && python -m pip install --no-cache-dir --find-links /wheels \
      "${TORCH}" "$(echo /metadata/*.whl)[${EXTRAS}]" ${PACKAGES} \
    && rm "$(command -v drawbar)" "$(command -v kubectl-drawbar)" \
    && echo /opt/drawbar >"$(python -c 'import site; print(site.getsitepackages()[0])')/drawbar.pth" \
    && echo drawbar:x:65532:65532::/tmp:/bin/sh >>/etc/passwd && echo drawbar:x:65532: >>/etc/group \
    && python -c "import torch, transformers"

FROM ${DEPENDENCIES}
COPY crds/drawbar_api /opt/drawbar/drawbar_api
COPY trainer-image/drawbar /opt/drawbar/drawbar
RUN python -m compileall -q /opt/drawbar && chmod -R a+rX /opt/drawbar \
    && python -c "import drawbar, drawbar_api"
# Some clouds mount the driver at /usr/local/nvidia.
ENV HOME=/tmp USER=drawbar PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
WORKDIR /tmp
CMD ["python", "-m", "drawbar.agent"]
