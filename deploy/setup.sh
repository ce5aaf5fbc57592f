# Sourced by the scripts in deploy/ and tests/: installs what is missing, and says so.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
environment=${DCPD_ENVIRONMENT:-${XDG_CACHE_HOME:-$HOME/.cache}/dcpd/venv}

say() {
    echo "==> $*" >&2
}

need_packages() {
    local package missing=() sudo=()
    if ! command -v dpkg-query >/dev/null; then
        say "This is not Debian or Ubuntu; assuming that the equivalents of these are installed: $*"
        return
    fi
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing system packages: ${missing[*]}"
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need_build_packages() {
    need_packages build-essential cmake ninja-build pkg-config libuv1-dev libprotobuf-c-dev \
        protobuf-c-compiler libxxhash-dev libjansson-dev libgrpc-dev libssl-dev \
        libsystemd-dev libinih-dev libevent-dev zlib1g-dev python3-dev python3-venv
}

# Activates an environment outside the checkout, with what a build needs and the given requirements.
# If the user's Python has PyTorch, the environment sees that Python's packages instead of fetching
# them.
need_environment() {
    local python=${PYTHON:-python3} identity borrowed
    identity=$("$python" -c 'import sys; print(sys.prefix, sys.version)')
    borrowed=$("$python" -c '
import importlib.util, os
found = importlib.util.find_spec("torch")
print(os.path.dirname(os.path.dirname(found.origin)) if found and found.origin else "")')
    # A Python that has its PyTorch from the environment would lose it if that were made anew.
    if [[ $identity != "$environment "* && $borrowed != "$environment/"* &&
        $identity != "$(cat "$environment/made-from" 2>/dev/null)" ]]; then
        say "Creating a Python environment in $environment"
        if [[ -e $environment && ! -e $environment/made-from ]]; then
            say "$environment exists and was not made by this script; set DCPD_ENVIRONMENT to a new folder"
            return 1
        fi
        rm -rf "$environment"
        mkdir -p "$environment"
        touch "$environment/made-from"
        "$python" -m venv "$environment"
        if [[ $borrowed ]]; then
            say "Using the PyTorch in $borrowed"
            echo "$borrowed" >"$("$environment/bin/python" -c \
                'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
        fi
        echo "$identity" >"$environment/made-from"
    fi
    export PATH=$environment/bin:$PATH
    local wanted=('scikit-build-core>=0.10' 'nvidia-cuda-runtime>=13.0' "$@")
    # Another build of NCCL must not be put over the one that a borrowed PyTorch brings.
    python -c 'import importlib.util as u; u.find_spec("nvidia.nccl").name' 2>/dev/null ||
        wanted+=('nvidia-nccl-cu13<2.33')
    if ! python -m pip install -q --no-index "${wanted[@]}" >/dev/null 2>&1; then
        say "Installing Python packages (PyTorch, if it is among them, takes some minutes): ${wanted[*]}"
        python -m pip install -q "${wanted[@]}"
    fi
}

need_python() {
    need_environment 'torch>=2.11' 'cryptography>=40' numpy "$@"
}

need_frameworks() {
    need_python accelerate lightning==2.6.6 peft transformers "$@"
    # Its checkpointing imports without the rest of what it requires.
    python -m pip install -q --no-deps torchtitan==0.4.0 spmd_types==0.3.1 attn_gym==0.0.17 torch_remat==0.2.2
}

need_micromamba() {
    command -v micromamba >/dev/null && return
    say "$1 from conda-forge, through micromamba. Install micromamba and put it on PATH. ${2:-}"
    return 1
}

# Puts an S3 server and a peer on PATH, and keeps every AWS library away from real accounts.
need_s3_tools() {
    local place=${XDG_CACHE_HOME:-$HOME/.cache}/dcpd/s3-tools name
    if [[ ! -x $place/bin/minio || ! -x $place/bin/s5cmd ]]; then
        need_micromamba "The S3 server for the tests comes"
        say "Installing MinIO and s5cmd in $place"
        micromamba create -q -y -p "$place" --override-channels -c conda-forge \
            minio-server=2025.01.20.14.49.07 s5cmd=2.3.0
    fi
    PATH=$PATH:$place/bin
    for name in "${!AWS_@}"; do unset "$name"; done
    export AWS_ACCESS_KEY_ID=test-key AWS_SECRET_ACCESS_KEY=test-secret AWS_EC2_METADATA_DISABLED=true \
        AWS_ENDPOINT_URL=http://127.0.0.1:9 AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
}

# Sets `toolchain` to a folder with the compiler, sysroot, libraries and Python headers of the wheel.
need_toolchain() {
    local pins python_pin=python==3.10.22 cache=${XDG_CACHE_HOME:-$HOME/.cache}/dcpd
    mapfile -t pins < <(sed "/^#/d; /^$/d; s/linux-64/linux-$(uname -m | sed s/x86_//)/" \
        "$root/deploy/wheel/toolchain.txt")
    toolchain=$cache/toolchain-$(sha256sum <<<"${pins[*]} $python_pin" | cut -c -12)
    [[ ! -e $toolchain/complete ]] || return 0
    need_micromamba "The wheel's compiler and libraries come" \
        "For this machine alone, 'pip install .' needs neither."
    say "Installing the wheel's toolchain in $toolchain"
    mkdir -p "$cache"
    (
        flock 9
        [[ ! -e $toolchain/complete ]] || exit 0
        rm -rf "$toolchain" "$toolchain.packages"
        # The notices are only in the unpacked packages, so these stay where nothing cleans them up.
        # OpenSSL reads settings and modules from its prefix, which only root may be able to create.
        CONDA_PKGS_DIRS=$toolchain.packages micromamba create -q -y -p "$toolchain" \
            --relocate-prefix /usr/lib/dcpd --override-channels -c conda-forge "${pins[@]}"
        # Only the headers of the oldest supported Python are used, so it needs no dependencies.
        CONDA_PKGS_DIRS=$toolchain.packages micromamba create -q -y -p "$toolchain/python" \
            --no-deps --override-channels -c conda-forge "$python_pin"
        touch "$toolchain/complete"
    ) 9>"$toolchain.lock"
}

# Runs `pip install` or `pip wheel` on this checkout. Only what has changed is compiled.
pip_build() {
    local static=OFF
    ! command -v dpkg-query >/dev/null || static=ON
    python -m pip "$@" -q --no-deps --no-build-isolation \
        --config-settings build-dir="${DCPD_WHEEL_BUILD:-$root/build/wheel}" \
        --config-settings cmake.define.DCPD_STATIC=$static "$root"
}

need_dcpd() {
    say "Building and installing dcpd"
    pip_build install --force-reinstall
}
