# The image of the Helm chart. After `make dist`: firesteel build -f deploy/Dockerfile -t REGISTRY/firesteel:0.1.0 dist
FROM debian:stable-slim
COPY firesteel_*.deb /tmp/
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates git /tmp/firesteel_*.deb \
    && rm -r /tmp/*.deb /var/lib/apt/lists
ENTRYPOINT ["firesteel"]
