#!/bin/sh
# Fuzzes the Parquet kernels with libFuzzer's coverage guidance, under AddressSanitizer and UBSan. It needs Clang
# with its runtime libraries (on Debian, clang and libclang-rt-dev). The corpus, and any input that fails, stay in
# build/fuzz, and a later run goes on from them.
#
#   tests/fuzz_parquet.sh SECONDS [OPTION OF LIBFUZZER]...
set -eu
cd "$(dirname "$0")/.."
seconds=$1
shift
kept=$PWD/build/fuzz
rm -rf "$kept/tree/engine" "$kept/tree/tests" && mkdir -p "$kept/tree"
tar -c --exclude=__pycache__ --exclude=stored engine floodmark tests README.md setup.py pyproject.toml | tar -x -C "$kept/tree"
cd "$kept/tree"

# Only the kernels that see a file's bytes are built again. The others stay as they were built in place.
find engine -name '*.pyx' ! -path '*/parquet/*' ! -name interning.pyx -delete
find engine \( -path '*/parquet/*.so' -o -name 'interning.*.so' \) -delete
CC="clang -fsanitize=fuzzer-no-link" LDSHARED="clang -shared" FLOODMARK_BUILD=sanitized \
    python setup.py -q build_ext --inplace

# Python is not built with the sanitizers, so their library is loaded first. Python's and Arrow's own allocators would
# hide the bounds of each block.
LD_PRELOAD="$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
    ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=16:malloc_context_size=2 UBSAN_OPTIONS=print_stacktrace=1 \
    PYTHONMALLOC=malloc ARROW_DEFAULT_MEMORY_POOL=system PYTHONPATH=$PWD \
    exec python -m tests.fuzz_parquet "$kept/corpus" -artifact_prefix="$kept/" -max_total_time="$seconds" \
    -max_len=4096 -timeout=60 -print_final_stats=1 "$@"
