# What compose.yaml's services extend. The NPU's mounts are those of vllm-ascend's quick start.
services:
  server:
    command: serve ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct} ${OPTIONS:-}
    environment:
      - HF_TOKEN
      - HF_ENDPOINT
      - HF_HUB_OFFLINE
      - VLLM_USE_MODELSCOPE
      - MODELSCOPE_API_TOKEN
      - VLLM_API_KEY
      - VLLM_CPU_KVCACHE_SPACE
      - EXT_ASCEND_INT8
      - EXT_ASCEND_SKIP_KERNELS
    ipc: host
    restart: unless-stopped
    volumes:
      - ${HOME}/.cache/huggingface:/root/.cache/huggingface
      - ${HOME}/.cache/modelscope:/root/.cache/modelscope
      # Compiled graphs, so that a restart does not compile the model again.
      - ${HOME}/.cache/vllm:/root/.cache/vllm
      - ${MODELS:-../models}:/models

  chip-a2: &published
    extends: {service: "npus-${CARDS:-1}"}
    ports: ["${ADDRESS:-127.0.0.1:8000}:8000"]
    devices: [/dev/devmm_svm]
  chip-310p: *published
  chip-a3:
    <<: *published
    extends: {service: "pairs-${CARDS:-1}"}
  # On the host's network no port is published, so the server itself keeps to 127.0.0.1.
  # A later --host in OPTIONS wins.
  chip-950:
    extends: {service: "npus-${CARDS:-1}"}
    network_mode: host
    command: serve ${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct} --host 127.0.0.1 ${OPTIONS:-}
    devices: [/dev/ummu, /dev/uburma]
    volumes:
      - /usr/local/Ascend/driver:/usr/local/Ascend/driver

  npus-1:
    extends: {service: server}
    devices: [/dev/davinci0, /dev/davinci_manager, /dev/hisi_hdc]
    volumes:
      - /usr/local/dcmi:/usr/local/dcmi
      - /usr/local/bin/npu-smi:/usr/local/bin/npu-smi
      - /usr/local/Ascend/driver/lib64/:/usr/local/Ascend/driver/lib64/
      - /usr/local/Ascend/driver/version.info:/usr/local/Ascend/driver/version.info
      - /etc/ascend_install.info:/etc/ascend_install.info
  # Compose has no loops, so each count adds one device to the count before it.
  npus-2: {extends: {service: npus-1}, devices: [/dev/davinci1]}
  npus-3: {extends: {service: npus-2}, devices: [/dev/davinci2]}
  npus-4: {extends: {service: npus-3}, devices: [/dev/davinci3]}
  npus-5: {extends: {service: npus-4}, devices: [/dev/davinci4]}
  npus-6: {extends: {service: npus-5}, devices: [/dev/davinci5]}
  npus-7: {extends: {service: npus-6}, devices: [/dev/davinci6]}
  npus-8: {extends: {service: npus-7}, devices: [/dev/davinci7]}
  npus-9: {extends: {service: npus-8}, devices: [/dev/davinci8]}
  npus-10: {extends: {service: npus-9}, devices: [/dev/davinci9]}
  npus-11: {extends: {service: npus-10}, devices: [/dev/davinci10]}
  npus-12: {extends: {service: npus-11}, devices: [/dev/davinci11]}
  npus-13: {extends: {service: npus-12}, devices: [/dev/davinci12]}
  npus-14: {extends: {service: npus-13}, devices: [/dev/davinci13]}
  npus-15: {extends: {service: npus-14}, devices: [/dev/davinci14]}
  npus-16: {extends: {service: npus-15}, devices: [/dev/davinci15]}

  # An A3 card has two dies, and needs both.
  pairs-1: {extends: {service: npus-2}}
  pairs-2: {extends: {service: npus-4}}
  pairs-3: {extends: {service: npus-6}}
  pairs-4: {extends: {service: npus-8}}
  pairs-5: {extends: {service: npus-10}}
  pairs-6: {extends: {service: npus-12}}
  pairs-7: {extends: {service: npus-14}}
  pairs-8: {extends: {service: npus-16}}
