apiVersion: v2
name: drawbar
description: Places LLM training jobs by GPU topology, and keeps them training through failures
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
