FROM node:22-slim
ENV NODE_ENV=production
WORKDIR /app
COPY --chown=nobody app.js .
RUN node --check app.js
USER nobody
EXPOSE 8000
CMD ["node", "app.js"]
