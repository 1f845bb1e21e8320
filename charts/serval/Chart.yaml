---
apiVersion: v2
appVersion: "0.3.0"
description: The entrypoint for hosts outside the cluster that run Calico's Felix
kubeVersion: ">=1.31.0-0"
name: serval
version: "0.3.0"
