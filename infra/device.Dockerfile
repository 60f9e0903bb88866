# A device or a gateway. From the top of the repository:
#   docker build -f infra/device.Dockerfile -t thinwire-device .
FROM python:3.12-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/thinwire \
    && /opt/thinwire/bin/pip install --no-cache-dir \
        -c /source/constraints.txt -r /source/infra/device-requirements.txt \
    && /opt/thinwire/bin/pip install --no-cache-dir --no-deps /source \
    && /opt/thinwire/bin/pip uninstall -y pip

FROM python:3.12-slim-bookworm
RUN install -d -o 10001 -g 10001 /state
COPY --from=build /opt/thinwire /opt/thinwire
ENV PATH=/opt/thinwire/bin:$PATH THINWIRE_STATE=/state
USER 10001:10001
WORKDIR /state
VOLUME /state
ENTRYPOINT ["thinwire", "edge"]
