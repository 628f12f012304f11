FROM python:3.13-slim
WORKDIR /app
COPY app.py .
RUN python3 -m compileall -q .
USER nobody
EXPOSE 8000
CMD ["python3", "-m", "app"]
