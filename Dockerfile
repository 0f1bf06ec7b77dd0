# Gateline with every extra that its own processes use: enough for a gate, `serve` and `mcp`.
FROM python:3.14-slim AS gates
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[cedar,http,kubernetes,mcp,msk,openapi]"
RUN useradd --uid 1000 --create-home gateline \
    && install -d -o gateline -m 700 /project/.gateline /project/data /handout \
    && chown gateline /project
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 1000
WORKDIR /project
CMD ["gateline", "--help"]

# With a project's tools and policy, for `apply` and the executors. Install what your tools need here.
FROM gates AS project
COPY examples/compose/apply.sh /opt/apply.sh
COPY examples/compose/project/ /project/
