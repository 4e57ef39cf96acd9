# A planner, two CPU workers and a gateway. Settings go in docker/.env: see docs/deployment.md.
name: evener

x-model: &model ${EVENER_MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}

x-environment: &environment
  EVENER_CLUSTER_TOKEN: # as in .env or the shell, and else unset
  HF_TOKEN: ${HF_TOKEN:-}

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 10s
  start_period: 1m

x-service: &service
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
    args: # as in .env or the shell, and else as in the Dockerfile
      BASE_IMAGE:
      TORCH_INDEX_URL:
  restart: unless-stopped
  stop_grace_period: 45s # open requests get 30 s to finish
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - cache:/cache
    - ${MODEL_DIR:-models}:/models:ro

x-worker: &worker
  <<: *service
  # The planner knows by their common name that workers share one host's cores and RAM.
  hostname: evener
  command: [worker, --listen, "0.0.0.0:50051", --allow-model, *model, --exit-on-fault]
  environment:
    <<: *environment
    EVENER_THREADS: # unset, a worker uses the cores that the others leave free
  healthcheck:
    <<: *healthcheck
    test: [CMD, evener, health, "127.0.0.1:50051"]

services:
  planner:
    <<: *service
    command: [planner, --listen, "0.0.0.0:50050"]
    environment: *environment
    volumes: []
    healthcheck:
      <<: *healthcheck
      test: [CMD, evener, health, "127.0.0.1:50050"]

  worker0: *worker
  worker1: *worker

  gateway:
    <<: *service
    command: [gateway, *model, --listen, "0.0.0.0:8080", --grpc-port, "50052"]
    environment:
      <<: *environment
      EVENER_API_KEY:
      EVENER_PLANNER: planner:50050
      EVENER_WORKERS: worker0:50051,worker1:50051
    env_file: # any other flag of the gateway, by its variable
      - path: .env
        required: false
    ports:
      - ${PUBLISH:-127.0.0.1:8080}:8080
    # They may start in any order. This is so that the gateway drains before the others stop.
    depends_on: [planner, worker0, worker1]
    healthcheck:
      <<: *healthcheck
      test: [CMD, evener, health, "127.0.0.1:50052"]
      start_period: 1h # the first start downloads the model

volumes:
  cache:
  models:
