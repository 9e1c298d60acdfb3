#!/bin/sh
# Install the plugin beside an image's vLLM. With --tests, install the test tools instead.
# Neither replaces a package of the image.
set -eu
cd "$(dirname "$0")/.."
python3 -m pip --version >/dev/null 2>&1 || python3 -m ensurepip
export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1
pins=$(mktemp)
python3 -m pip list --format=freeze | grep -v '^vllm.ext.ascend=' > "$pins"
if [ "${1:-}" = --tests ]; then
    python3 -m pip install --constraint "$pins" hypothesis pytest pytest-timeout
else
    # vLLM has brought the rest. Resolving those again would fail on any conflict in the image.
    python3 -m pip install --constraint "$pins" "backports.zstd; python_version < '3.14'" \
        "chardet>=7.8" pyarrow "xopen>=2"
    python3 -m pip install --no-deps .
fi
rm "$pins"
