# The tools that only these tests need. conftest.py installs them in build/deploy-tools.
name: meshplan-deploy-tools
channels:
  - conda-forge
  - nodefaults
dependencies:
  - bubblewrap
  - docker-compose
  - etcd
  - kubernetes-client=1.34
  - kubernetes-helm=4
  - kubernetes-server=1.34
  - rattler-build
