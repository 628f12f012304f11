apiVersion: v2
name: firesteel
description: Sandboxes that are microVMs, on every node that has KVM
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
