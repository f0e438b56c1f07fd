# From the top of the repository:
#   docker build -f launch/Dockerfile -t ovwsod .            # or --build-arg JAX=tpu, or =cpu
#   docker run --gpus all --stop-timeout 120 -v "$PWD:/data" ovwsod --config=... --workdir=...
FROM python:3.14-slim
ARG JAX=cuda12

RUN apt-get update && apt-get install --yes --no-install-recommends wordnet-base \
    && rm -rf /var/lib/apt/lists/*
COPY requirements.txt /src/
RUN pip install --no-cache-dir --requirement /src/requirements.txt "jax[$JAX]"
COPY pyproject.toml README.md LICENSE /src/
COPY ovwsod_jax /src/ovwsod_jax
RUN pip install --no-cache-dir --no-deps /src

WORKDIR /data
ENV XDG_CACHE_HOME=/data/.cache
ENTRYPOINT ["ovwsod"]
