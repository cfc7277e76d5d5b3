# The newest PyTorch and transformers that the client supports. PyTorch is PyPI's wheel for CUDA.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - torch==2.16.0
      - torchvision
      - nvidia-cuda-crt==13.*  # Headers that the null GPU needs.
      - googleapis-common-protos
      - grpcio
      - grpcio-status
      - jinja2
      - peft
      - plotly
      - protobuf
      - pytest
      - pytest-xdist
      - pyyaml
      - rich
      - tenacity
      - timm
      - torchdata
      - transformers==5.27.*
