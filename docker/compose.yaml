# One service for each kind of hardware: `docker compose -f docker/compose.yaml up --build npu`.
# MODEL is a hub name or /models/NAME, OPTIONS goes to `serve`, and ADDRESS is the host's side.
# CARDS is the number of cards, and CHIP one of a2, a3, 310p and 950.
services:
  npu:
    extends: {file: hosts.yaml, service: "chip-${CHIP:-a2}"}
    profiles: [npu]
    image: vllm-ext-ascend:npu-${CHIP:-a2}
    pull_policy: never
    build:
      context: ..
      dockerfile: docker/Dockerfile.npu
      args: {CHIP: "${CHIP:-a2}"}

  cuda:
    extends: {file: hosts.yaml, service: server}
    profiles: [cuda]
    build: {context: .., dockerfile: docker/Dockerfile.cuda}
    ports: &ports ["${ADDRESS:-127.0.0.1:8000}:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: "${CARDS:-all}", capabilities: [gpu]}]

  cpu:
    extends: {file: hosts.yaml, service: server}
    profiles: [cpu]
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    ports: *ports
    # Lets vLLM bind its memory to a NUMA node.
    cap_add: [SYS_NICE]
