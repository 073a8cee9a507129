# An image whose `ray start` and `ray stop` are nodectl's. See docs/kuberay.md. In a clone:
#
#   docker build -f config/Dockerfile -t ray-with-nodectl .
FROM debian:12-slim

# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md constraints.txt /src/
COPY supervisor /src/supervisor
RUN python3 -m venv /opt/ray \
    && /opt/ray/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[ray]'

# /usr/local/bin stays on PATH in a login shell, which KubeRay uses before release 1.4.
RUN /opt/ray/bin/nodectl shim /usr/local/bin && ln -s /opt/ray/bin/nodectl /usr/local/bin/ \
    && useradd --create-home --uid 1000 ray
ENV PATH=/usr/local/bin:/opt/ray/bin:/usr/bin:/bin
USER 1000
CMD ["nodectl", "run", "--head"]
