FROM golang:1.24 AS build
WORKDIR /src
RUN --mount=type=bind,target=. --mount=type=cache,target=/root/.cache \
    go build -ldflags '-s -linkmode external -extldflags -static' -o /app main.go

FROM scratch
COPY --from=build /app /
USER 65534
EXPOSE 8000
ENTRYPOINT ["/app"]
