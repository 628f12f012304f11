FROM gcc:14 AS build
COPY app.c .
RUN gcc -O2 -Wall -Wextra -Werror -static -o /app app.c

FROM scratch
COPY --from=build /app /
USER 65534
EXPOSE 8000
ENTRYPOINT ["/app"]
