#!/usr/bin/env bash
# Run pytest on another Python, or on another platform under emulation. `make` has a target for each.
#
#   tests/on_platform.sh PLATFORM VERSION highest|lowest-direct [pytest's arguments]
#
# PLATFORM is native, aarch64, m1 or windows. It needs x86-64 Linux, micromamba and uv. The emulated
# ones need Debian's qemu-user-static, or wine and wine64. What it installs goes in .venv/.
set -euo pipefail
cd "$(dirname "$0")/.."
platform=$1 version=$2 resolution=$3
shift 3

case $platform in
    native) system=linux-64 wheels=x86_64-manylinux_2_28 ;;
    aarch64 | m1) system=linux-aarch64 wheels=aarch64-manylinux_2_28 ;;
    windows) system=win-64 wheels=x86_64-pc-windows-msvc ;;
    *) echo "Expected native, aarch64, m1 or windows, got $platform." >&2 && exit 2 ;;
esac
prefix=$PWD/.venv/$system-$version
site=$prefix-$resolution

if [ ! -d "$prefix" ]; then
    packages=("python=$version")
    [ $system != linux-aarch64 ] || packages+=(sysroot_linux-aarch64=2.28)
    micromamba create --quiet --yes --platform $system -p "$prefix" -c conda-forge "${packages[@]}"
fi

install() {
    uv pip install --quiet --upgrade --target "$site" --only-binary :all: \
        --python-version "$version" --python-platform $wheels "$@"
}
# The lowest version of each is the lowest that has a wheel for this Python.
install pytest mpmath sympy
install --resolution "$resolution" --requirements pyproject.toml \
    $([ "$platform" != native ] || echo --extra onnx "onnxruntime>=1.20")
ls "$site" | sed -nE 's/^((llvmlite|numpy|scipy)-.*)\.dist-info/\1/p' | xargs echo "$platform, Python $version:"

# Many tests start Python again, and compiling its modules under emulation takes minutes.
unset PYTHONDONTWRITEBYTECODE
export GRADATIM_NUM_THREADS=2 OPENBLAS_NUM_THREADS=1 PYTHONPATH=$site:$PWD/src
case $platform in
    native) python=("$prefix/bin/python") ;;
    aarch64 | m1)
        cpu=$([ "$platform" = m1 ] && echo max,sve=off || echo neoverse-n1)
        # Tests start Python again by the name that it goes by, which must lead through the emulator.
        python=("$prefix/bin/python-$platform")
        cat > "$python" <<END
#!/bin/sh
exec qemu-aarch64-static -cpu $cpu -L "$prefix/aarch64-conda-linux-gnu/sysroot" \\
    -E LD_LIBRARY_PATH="$prefix/lib" -0 "$python" "$prefix/bin/python$version" "\$@"
END
        chmod +x "$python"
        unset OPENBLAS_CORETYPE
        [ "$platform" != m1 ] || set -- -p as_apple_m1 "$@"
        ;;
    windows)
        export WINEPREFIX=$PWD/.venv/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b'
        export PYTHONPATH="Z:$site;Z:$PWD/src"
        [ -d "$WINEPREFIX" ] || wine winecfg -v win10
        # Python asks WMI which platform it is on, and Wine's never answers.
        echo 'import sys; sys.modules["_wmi"] = None' > "$site/sitecustomize.py"
        # safetensors needs this one function of a library that Wine 8 lacks.
        printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n' > "$prefix/rng.def"
        ld -m i386pep --shared --entry 0 -o "$prefix/bcryptprimitives.dll" "$prefix/rng.def"
        python=(wine "$prefix/python.exe")
        ;;
esac
# Under Wine, Python starts only if its streams are pipes.
: | "${python[@]}" -m pytest -q -p no:cacheprovider "$@" 2>&1 | cat
