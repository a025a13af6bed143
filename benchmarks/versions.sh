#!/usr/bin/env bash
# Runs the probe's tests on other versions of Python and torch. Usage: versions.sh [PYTHON:TORCH]...
set -euo pipefail
cd "$(dirname "$0")/.."
command -v micromamba >/dev/null || { echo "micromamba is needed, for conda-forge's CPU builds of torch." >&2; exit 2; }
(($#)) || set -- 3.10:2.4 3.13:2.9 3.14:2.10 3.13:2.14

failed=()
for pair in "$@"; do
    prefix=$PWD/build/python${pair%:*}-torch${pair#*:}
    if [ ! -e "$prefix/ready" ]; then
        micromamba create --yes --prefix "$prefix" --channel conda-forge \
            "python=${pair%:*}" "pytorch-cpu=${pair#*:}" numpy pip >/dev/null
        "$prefix/bin/pip" install --quiet --root-user-action ignore --editable . pytest pytest-asyncio pytest-xdist
        touch "$prefix/ready"
    fi
    "$prefix/bin/python" -c 'import platform, torch; print("Python", platform.python_version(), "torch", torch.__version__)'
    "$prefix/bin/pytest" --quiet --tb=short --numprocesses 2 --dist loadfile \
        tests/probe tests/gpu/test_profiler_windows.py tests/outside/test_late_probe.py || failed+=("$pair")
done
((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}" >&2; exit 1; }
