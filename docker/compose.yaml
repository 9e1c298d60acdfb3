# One service for each kind of hardware: `docker compose -f docker/compose.yaml up --build npu`.
# MODEL is a hub name or /models/NAME, OPTIONS goes to `serve`, and ADDRESS is the host's side.
x-server: &server
  command: serve ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct} ${OPTIONS:-}
  ports: ["${ADDRESS:-127.0.0.1:8000}:8000"]
  environment: [HF_TOKEN, VLLM_API_KEY, VLLM_CPU_KVCACHE_SPACE, EXT_ASCEND_INT8]
  ipc: host
  volumes:
    - &cache ${HOME}/.cache/huggingface:/root/.cache/huggingface
    - &models ${MODELS:-../models}:/models

services:
  npu:
    <<: *server
    profiles: [npu]
    build:
      context: ..
      dockerfile: docker/Dockerfile.npu
      args: {CHIP: "${CHIP:-a2}"}
    # From vllm-ascend's quick start. Add a davinci device for each further NPU; A3 needs two.
    devices:
      - /dev/davinci0
      - /dev/davinci_manager
      - /dev/devmm_svm
      - /dev/hisi_hdc
    volumes:
      - *cache
      - *models
      - /usr/local/dcmi:/usr/local/dcmi
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi
      - /usr/local/Ascend/driver/lib64/:/usr/local/Ascend/driver/lib64/
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info
      - /etc/ascend_install.info:/etc/ascend_install.info

  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: .., dockerfile: docker/Dockerfile.cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  cpu:
    <<: *server
    profiles: [cpu]
    build: {context: .., dockerfile: docker/Dockerfile.cpu}
    # Lets vLLM bind its memory to a NUMA node.
    cap_add: [SYS_NICE]
