# One image for the daemon and the trainer. From the top of the checkout:
#   docker build -f deploy/examples/Dockerfile -t dcpd-train .
FROM mambaorg/micromamba:2 AS micromamba

FROM debian:12 AS build
COPY . /source
RUN --mount=from=micromamba,source=/bin/micromamba,target=/usr/local/bin/micromamba \
    /source/deploy/install-dependencies && /source/deploy/build-wheel /wheels

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir /wheels/*.whl numpy
COPY deploy/examples/train.py /app/train.py
WORKDIR /app
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --uid 1000 --create-home trainer
USER 1000
# On its own, a container needs a daemon that flushes before the container ends. Give `docker stop`
# the time for that, with --time.
ENTRYPOINT ["dcpctl", "run", "--"]
CMD ["torchrun", "--standalone", "--nproc-per-node", "auto", "train.py", "/checkpoints/run"]
