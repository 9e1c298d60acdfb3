#!/bin/sh
# Install the plugin beside an image's vLLM. With --tests, install the test tools instead.
# Neither replaces a package of the image.
set -eu
cd "$(dirname "$0")/.."
python3 -m pip --version >/dev/null 2>&1 || python3 -m ensurepip
export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1
if [ "${1:-}" = --tests ]; then
    pins=$(mktemp)
    python3 -m pip list --format=freeze | grep -v '^vllm.ext.ascend=' > "$pins"
    python3 -m pip install --constraint "$pins" hypothesis pytest pytest-timeout
    rm "$pins"
else
    # vLLM has brought all of the plugin's dependencies.
    python3 -m pip install --no-deps .
fi
