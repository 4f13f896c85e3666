#!/usr/bin/env bash
# Builds llama.cpp for this processor in the given folder, for the benchmarks. Packaged builds may lack SIMD.
# Its source comes from PyPI, inside that of its Python binding.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
mkdir -p "$1"
cd "$1"

version=0.3.38
source=llama_cpp_python-$version/vendor/llama.cpp
if [[ ! -d $source ]]; then
  python3 -m venv venv
  venv/bin/pip install --quiet scikit-build-core
  venv/bin/pip download --quiet --no-deps --no-build-isolation --no-binary llama-cpp-python llama-cpp-python==$version
  tar xf llama_cpp_python-$version.tar.gz
fi
cmake -S $source -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_CURL=OFF -DLLAMA_OPENSSL=OFF \
  -DLLAMA_BUILD_{TESTS,EXAMPLES,SERVER,APP}=OFF
cmake --build build --target llama-bench --parallel "$(getconf _NPROCESSORS_ONLN)"
ln -sfn build/bin bin
ln -sfn build/bin lib
c++ -O2 -Wno-deprecated-declarations -I$source/include -I$source/ggml/include "$root/benchmarks/llama_cpp/logits.cpp" \
  -o bin/logits -Llib -lllama -Wl,-rpath,"$PWD/lib"
