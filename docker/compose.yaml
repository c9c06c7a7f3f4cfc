# An evaluation job, and the aggregator beside it:
#   docker compose -f docker/compose.yaml up --build
# The aggregator keeps watching after the job ends. `down --volumes` deletes the evaluations.
name: gatherless

x-shared: &shared
  # The aggregator publishes into folders that the job made, so they run as one user.
  user: "1000:1000"
  volumes:
    - evals:/evals
  # Process 1 would ignore a SIGTERM that came before Python had set its handler.
  init: true

services:
  job:
    <<: *shared
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: job
    command:
      - torchrun
      - --nproc-per-node=3
      - --rdzv-backend=c10d
      - --rdzv-endpoint=127.0.0.1:0
      - --local-addr=127.0.0.1
      - /opt/examples/train_digits.py
      - /evals/digits

  aggregator:
    <<: *shared
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: aggregator
    command: [watch, /evals]
    restart: unless-stopped

volumes:
  evals:
