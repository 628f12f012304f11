FROM python:3.13-slim AS runtime
RUN pip install --no-cache-dir flask psycopg2-binary

FROM runtime
COPY app.py /
USER nobody
CMD ["python3", "/app.py"]
