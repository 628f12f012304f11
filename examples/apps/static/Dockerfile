FROM busybox
COPY site /www
USER nobody
EXPOSE 8000
CMD httpd -p 8000 -h /www && echo listening && exec sleep infinity
