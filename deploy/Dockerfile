# From the root of the checkout: docker build -f deploy/Dockerfile -t riffle .
FROM python:3.11-slim AS build
ARG EXTRAS=hdf5,tokenize
COPY . /src
RUN python -m venv /opt/riffle \
    && /opt/riffle/bin/pip install --no-cache-dir "/src[$EXTRAS]" \
    && /opt/riffle/bin/pip uninstall -y pip \
    && cp /src/deploy/train.py /opt/riffle/

FROM python:3.11-slim
COPY --from=build /opt/riffle /opt/riffle
RUN install -d -o 10001 -g 10001 /var/lib/riffle /var/cache/riffle
ENV PATH=/opt/riffle/bin:$PATH HOME=/var/cache/riffle XDG_STATE_HOME=/var/lib XDG_CACHE_HOME=/var/cache
USER 10001:10001
EXPOSE 7470
ENTRYPOINT ["riffle"]
CMD ["serve", "/etc/riffle/recipes", "--listen=0.0.0.0:7470", "--tls-cert=/etc/riffle/tls/tls.crt", \
    "--tls-key=/etc/riffle/tls/tls.key", "--access=/etc/riffle/access/access.yaml"]
