# From the top of the repository: docker build -f deploy/Dockerfile -t levee .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/levee /usr/local/bin/levee
# A number, so that Kubernetes can check runAsNonRoot.
USER 65532:65532
ENV LEVEE__LISTEN=0.0.0.0:8080 LEVEE__ADMIN__LISTEN=0.0.0.0:9080
EXPOSE 8080 9080
ENTRYPOINT ["/usr/local/bin/levee"]
CMD ["serve", "--config", "/etc/levee/levee.toml"]
