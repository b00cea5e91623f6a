FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin spool && strip target/release/spool

FROM debian:bookworm-slim
RUN useradd --uid 10464 --user-group --no-create-home --home-dir /var/lib/spool spool \
    && install -d -m 0700 -o spool -g spool /var/lib/spool
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/spool /usr/bin/
USER 10464:10464
# Acknowledged rows wait here, so it must outlive the container.
VOLUME /var/lib/spool
EXPOSE 9464
ENTRYPOINT ["spool"]
CMD ["run"]
