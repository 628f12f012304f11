# A Flask app and its PostgreSQL. docs/compose.md forks it.
services:
  web:
    build: web
    ports: ["${WEB_PORT:-8000}:8000"]
    environment:
      DATABASE: host=db user=postgres password=${DB_PASSWORD:-example}
    depends_on:
      db: {condition: service_healthy}
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/8000"]
      start_period: 10m
      start_interval: 500ms
  db:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: ${DB_PASSWORD:-example}
    volumes: ["data:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      start_period: 10m
      start_interval: 500ms

volumes:
  data:
