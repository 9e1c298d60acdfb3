#!/bin/bash
# Run a command as a shell in vllm-ascend's image would. That image keeps part of its environment in
# ~/.bashrc, which an entry point never reads. WITH_CANN_ROOT is for tests.
root=${WITH_CANN_ROOT:-}
for setup in "$root"/usr/local/Ascend/{ascend-toolkit,nnal/atb}/set_env.sh; do
    # With no arguments, because ATB's script would read ours as its own.
    if [ -f "$setup" ]; then load() { source "$setup"; } && load; fi
done
# Ubuntu's place, then openEuler's.
for jemalloc in "$root"/usr/{"lib/$(uname -m)-linux-gnu",lib64}/libjemalloc.so.2; do
    if [ -f "$jemalloc" ]; then export LD_PRELOAD=$jemalloc${LD_PRELOAD:+:$LD_PRELOAD} && break; fi
done
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/lib
if [[ ${SOC_VERSION:-} == ascend310p* ]]; then
    ai_cpu=/root/aicpu_kernels/0/aicpu_kernels_device/sand_box
    LD_LIBRARY_PATH=/usr/local/Ascend/driver/lib64:/usr/lib64:$ai_cpu:$LD_LIBRARY_PATH
    # The image's own entry point starts the driver's daemons on a board with no PCI accelerator.
    entry_point=$root/usr/local/bin/entrypoint.sh
    if [ -x "$entry_point" ]; then set -- "$entry_point" "$@"; fi
fi
exec "$@"
