# The one image of the controller, the gateway and servalctl. Build it with scripts/image, which gathers rootfs/.
FROM scratch
COPY rootfs/ /
LABEL org.opencontainers.image.title="Serval" org.opencontainers.image.licenses="Apache-2.0"
ENV PATH=/usr/bin
USER 10001:10001
CMD ["/usr/bin/serval-gateway"]
