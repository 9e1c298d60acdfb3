name: Report from a real chip
description: Tell us how the plugin ran on your NPU or GPU, whether it worked or not.
labels: [chip report]
body:
  - type: markdown
    attributes:
      value: |
        Run `vllm-ext-ascend report` on the machine. It takes at most ten minutes, downloads
        nothing and sends nothing. It writes `chip-report.json`, which holds no host name, path or
        key. Read the file before you attach it.
  - type: textarea
    id: report
    attributes:
      label: chip-report.json
      description: Drag the file here, or paste its text.
    validations:
      required: true
  - type: input
    id: machine
    attributes:
      label: The machine and the image
      placeholder: Atlas 800I A2, with vllm-ascend's image v0.30.0.post2
  - type: textarea
    id: model
    attributes:
      label: A model that you served, if any
      description: >-
        Give its name, your command, and what happened. The log's lines that start with "Layer"
        help most. Remove keys and paths from whatever you paste.
