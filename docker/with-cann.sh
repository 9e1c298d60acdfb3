#!/bin/bash
# Run a command with CANN's libraries on the path, as a shell in Ascend's image has them.
for setup in /usr/local/Ascend/{ascend-toolkit,nnal/atb}/set_env.sh; do
    # With no arguments, because ATB's script would read ours as its own.
    if [ -f "$setup" ]; then load() { source "$setup"; } && load; fi
done
exec "$@"
