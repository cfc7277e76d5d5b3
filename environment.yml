name: meshplan
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The fake device uses LibTorch internals, so its version is exact.
  - python=3.11
  - pytorch=2.13.0=cpu*
  - libtorch=2.13.0=cpu*
  # Server
  - libgrpc=1.83
  - libprotobuf=7.35
  - libabseil
  - libhwy=1
  - libpq=18
  - libsqlite=3
  - openssl=3
  - prometheus-cpp=1
  - rapidjson
  - zlib
  # Python client
  - grpcio=1.83
  - grpcio-status
  - googleapis-common-protos
  - protobuf=7.35
  - pyyaml
  - rich
  - safetensors
  # Build
  - cxx-compiler
  - cmake>=3.28
  - ninja
  - ccache
  - pip
  - scikit-build-core
  # Tests and benchmarks
  - gtest
  - gmock
  - benchmark
  - compiler-rt=22.*
  - grpcurl
  - highs
  - postgresql=18
  - pytest
  - pytest-xdist
  - peft
  - transformers=5.17
  - torchvision=*=cpu*
  - timm
  # Linters
  - buf
  - clang-tools=22.*
  - clang-22
  - ruff
  - mypy
  - types-protobuf
  - types-pyyaml
