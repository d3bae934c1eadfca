# A trial set-up on one machine: S3, two replicas and Prometheus. Its ports are open to that machine only.
#
#   export S3_SECRET=$(openssl rand -hex 16)
#   docker compose -f deploy/compose/compose.yaml up --build
name: riffle

x-riffle: &riffle
  image: riffle
  pull_policy: never
  environment:
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_DEFAULT_REGION: us-east-1
    AWS_ACCESS_KEY_ID: riffle
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?choose a secret for S3}

x-replica: &replica
  <<: *riffle
  command:
    - serve
    - /etc/riffle/recipes
    - --listen=0.0.0.0:7470
    - --metrics=0.0.0.0:7471
    - --state=s3://riffle/state
    - --memory=1GiB
    - --disk=5GiB
    - --insecure
  volumes: [./recipes:/etc/riffle/recipes:ro]
  mem_limit: 2g
  restart: unless-stopped
  depends_on:
    fill: {condition: service_completed_successfully}

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -dir=/data, -ip=s3, -s3, -master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=100]
    environment:
      AWS_ACCESS_KEY_ID: riffle
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?choose a secret for S3}
    volumes: [s3:/data]

  fill:
    <<: *riffle
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    entrypoint: [python, /etc/riffle/fill.py]
    volumes: [./fill.py:/etc/riffle/fill.py:ro]
    depends_on: [s3]

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7471:7471"]

  replica-2:
    <<: *replica
    ports: ["127.0.0.1:7480:7470", "127.0.0.1:7481:7471"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

volumes:
  s3:
