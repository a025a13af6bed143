#!/usr/bin/env bash
# Runs the probe's tests on other versions of Python and torch. Usage: versions.sh [PYTHON:TORCH | cuda:TORCH]...
# The first kind is a CPU build from conda-forge. The second is PyPI's CUDA build, on the stand-in GPU too.
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || set -- 3.10:2.4 3.13:2.9 3.14:2.10 3.13:2.14 cuda:2.11 cuda:2.16
tools=(--quiet --root-user-action ignore --editable . cloudpickle pillow pytest pytest-asyncio pytest-xdist)
pytest=(pytest --quiet --tb=short --numprocesses 2)

set_up() {
    if [ "$1" = cuda ]; then
        python3 -m venv "$3"
        "$3/bin/pip" install --no-compile "torch==$2.*" "${tools[@]}"
        cuda=$("$3/bin/python" -c 'import torch; print(torch.version.cuda)')
        "$3/bin/pip" install --quiet "nvidia-cuda-crt==$cuda.*" nvidia-cuda-cccl
    else
        command -v micromamba >/dev/null || { echo "micromamba is needed, for conda-forge's builds." >&2; exit 2; }
        micromamba create --yes --prefix "$3" --channel conda-forge "python=$1" "pytorch-cpu=$2" numpy pip >/dev/null
        "$3/bin/pip" install "${tools[@]}"
    fi
    touch "$3/ready"
}

failed=()
for pair in "$@"; do
    prefix=$PWD/build/python${pair%:*}-torch${pair#*:}
    [ -e "$prefix/ready" ] || set_up "${pair%:*}" "${pair#*:}" "$prefix"
    "$prefix/bin/python" -c 'import platform, torch; print("Python", platform.python_version(), "torch", torch.__version__)'
    PATH=$prefix/bin:$PATH "${pytest[@]}" --dist loadfile \
        tests/probe tests/gpu/test_profiler_windows.py tests/outside/test_late_probe.py || failed+=("$pair")
    if [ "${pair%:*}" = cuda ]; then
        PATH=$prefix/bin:$PATH tests/vgpu/vgpu -n 3 "${pytest[@]}" tests/cuda tests/vgpu || failed+=("$pair")
    fi
done
((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}" >&2; exit 1; }
