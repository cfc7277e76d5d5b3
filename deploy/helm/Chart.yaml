apiVersion: v2
name: meshplan
description: Plans how to train PyTorch models on a cluster
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # For gRPC probes.
