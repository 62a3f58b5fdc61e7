# From the top of the repository: docker build -f deploy/Dockerfile -t levee .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# --build-arg BUILD=optimised takes three times as long, and gives a quicker program.
ARG BUILD=release
RUN if [ "$BUILD" = optimised ]; then make optimised; else cargo build --locked --release; fi \
    && cp "target/$BUILD/levee" /levee

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /levee /usr/local/bin/levee
# A number, so that Kubernetes can check runAsNonRoot.
USER 65532:65532
ENV LEVEE__LISTEN=0.0.0.0:8080 LEVEE__ADMIN__LISTEN=0.0.0.0:9080
EXPOSE 8080 9080
ENTRYPOINT ["/usr/local/bin/levee"]
CMD ["serve", "--config", "/etc/levee/levee.toml"]
