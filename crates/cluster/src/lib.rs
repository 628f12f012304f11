//! Nodes and gateways on Kubernetes.
