# Every command. From the top of the repository: docker build -f infra/Dockerfile -t thinwire .
FROM python:3.12-slim-bookworm AS build
COPY . /source
# XGBoost brings NVIDIA's NCCL, which it uses only across GPUs.
RUN python -m venv /opt/thinwire \
    && /opt/thinwire/bin/pip install --no-cache-dir -c /source/constraints.txt /source \
    && /opt/thinwire/bin/pip uninstall -y nvidia-nccl-cu12

FROM python:3.12-slim-bookworm
# LightGBM needs OpenMP from the system. Debian drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 /state
COPY --from=build /opt/thinwire /opt/thinwire
ENV PATH=/opt/thinwire/bin:$PATH NUMBA_CACHE_DIR=/state/kernels
USER 10001:10001
WORKDIR /state
VOLUME /state
ENTRYPOINT ["thinwire"]
