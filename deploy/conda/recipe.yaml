# rattler-build build --recipe deploy/conda --channel conda-forge --output-dir build/conda
package:
  name: meshplan
  version: 0.1.0

source:
  path: ../..

build:
  script:
    - cmake -B build/package -G Ninja $CMAKE_ARGS -DBUILD_TESTING=OFF -DPython_EXECUTABLE=$PYTHON
    - cmake --build build/package --target programs --parallel $CPU_COUNT
    - cmake --install build/package --component worker
    - cmake --install build/package --component service

# The versions are those of environment.yml. The host's libraries add themselves to `run`.
requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake >=3.28
    - ninja
  host:
    - python 3.11.*
    - libtorch ==2.13.0 cpu*
    - libgrpc 1.83.*
    - libprotobuf 7.35.*
    - libabseil
    - libhwy 1.*
    - libpq 18.*
    - libsqlite 3.*
    - mimalloc 3.*
    - openssl 3.*
    - prometheus-cpp 1.*
    - rapidjson
    - zlib
    - googleapis-common-protos
  run:
    - python
    - pytorch ==2.13.0
    - grpcio 1.83.*
    - grpcio-status
    - googleapis-common-protos
    - jinja2
    - numpy
    - plotly
    - protobuf 7.35.*
    - pyyaml
    - rich
    - sympy
    - tenacity
    - torchdata

tests:
  - script:
      - meshplan solve chain docs/examples/chain.json
      - python -c "import meshplan; meshplan.Client().close()"
    files:
      source:
        - docs/examples/chain.json

about:
  summary: Plans sharding and checkpointing for PyTorch training
  license: Apache-2.0
  license_file: LICENSE
