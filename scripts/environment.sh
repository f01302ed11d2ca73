# Shared by scripts/train and scripts/test.

fail() {
    echo "$0: $*" >&2
    exit 1
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then set -- "$PYTHON"; else set -- python3.13 python3.12 python3.11 python3; fi
    for name; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "needs Python 3.11 or newer; set PYTHON to its path"
}

# Makes the virtual environment in that folder if there is none, and puts it first on PATH.
enter_environment() {
    "${CXX:-c++}" --version >/dev/null 2>&1 ||
        fail "needs a C++ compiler: xcode-select --install on a Mac, apt install g++ on Debian"
    unset PYTHONPATH
    if [ ! -x "$1/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv --clear "$1"
    fi
    PATH=$(cd "$1" && pwd)/bin:$PATH
}
