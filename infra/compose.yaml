# Mosquitto, Kafka, the bridge and the cloud job on one machine. See docs/install.md.
#
#   thinwire enrol model.bundle --sites sites.txt -o fleet \
#       --host broker.example --host mosquitto --broker-dir /mosquitto/config
#   export BUNDLE=$PWD/model.bundle FLEET=$PWD/fleet BROKER_USER=$(stat -c %u:%g fleet/broker)
#   MQTT_LISTEN=0.0.0.0 docker compose -f infra/compose.yaml up -d
name: thinwire

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local

x-job: &job
  <<: *service
  build:
    context: ..
    dockerfile: infra/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  stop_grace_period: 60s
  environment:
    THINWIRE_MQTT: mqtts://mosquitto:8883
    THINWIRE_KAFKA: kafka:9092
    THINWIRE_METRICS: 0.0.0.0:9100
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request as r; r.urlopen("http://127.0.0.1:9100/health", timeout=5)
    start_period: 60s
  depends_on:
    kafka:
      condition: service_healthy
    mosquitto:
      condition: service_started

x-bundle: &bundle
  type: bind
  source: ${BUNDLE:?the absolute path of the bundle}
  target: /model.bundle
  read_only: true

services:
  mosquitto:
    <<: *service
    image: eclipse-mosquitto:2.0
    user: ${BROKER_USER:?the UID and GID that own the broker folder, as UID:GID}
    read_only: true
    ulimits:
      nofile: 1048576
    ports: ["${MQTT_LISTEN:-127.0.0.1}:8883:8883"]
    volumes:
      - type: bind
        source: ${FLEET:?the absolute path of the folder that enrol wrote}/broker
        target: /mosquitto/config
        read_only: true

  # One node with no password, reachable only by these services and from this machine.
  kafka:
    <<: *service
    image: apache/kafka:4.3.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: JOBS://:9092,HOST://:9094,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: JOBS://kafka:9092,HOST://127.0.0.1:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: JOBS:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: JOBS
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # With no replica, only the disk can carry an acknowledged frame through a power cut.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9094:9094"]
    volumes: ["kafka:/var/lib/kafka/data"]
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/9092"]
      interval: 5s
      start_period: 60s

  bridge:
    <<: *job
    command: [bridge, /model.bundle]
    env_file: ${FLEET}/jobs/bridge.env
    ports: ["127.0.0.1:9101:9100"]
    volumes: [*bundle]

  cloud:
    <<: *job
    command: [cloud, /model.bundle, --state, /state/cloud]
    env_file: ${FLEET}/jobs/cloud.env
    ports: ["127.0.0.1:9102:9100"]
    volumes: [*bundle, "cloud:/state"]

volumes:
  cloud:
  kafka:
