# An invented cluster of three nodes, cut down from the form that kubectl saves.
# Audit it with its scrape:  giveway audit cluster.yaml dcgm.prom
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: Node
  metadata:
    name: gpu-1
    labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3, nvidia.com/gpu.count: "4"}
  status:
    allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "4"}
    conditions: [{type: Ready, status: "True", lastHeartbeatTime: "2025-03-10T14:55:00Z"}]
- apiVersion: v1
  kind: Node
  metadata:
    name: gpu-2
    labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3, nvidia.com/gpu.count: "4"}
  status:
    allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "4"}
    conditions: [{type: Ready, status: "True", lastHeartbeatTime: "2025-03-10T14:55:00Z"}]
- apiVersion: v1
  kind: Node
  metadata:
    name: gpu-3
    labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3, nvidia.com/gpu.count: "4"}
  status:
    allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "4"}
    conditions: [{type: Ready, status: "True", lastHeartbeatTime: "2025-03-10T14:55:00Z"}]
- apiVersion: v1
  kind: Pod
  metadata: {namespace: research, name: jupyter-ana, creationTimestamp: "2025-03-04T09:00:00Z"}
  spec:
    nodeName: gpu-1
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: "2"}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata: {namespace: search, name: embedder, creationTimestamp: "2025-03-07T11:00:00Z"}
  spec:
    nodeName: gpu-1
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: "1"}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata: {namespace: vision, name: finetune, creationTimestamp: "2025-03-10T08:00:00Z"}
  spec:
    nodeName: gpu-2
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: "3"}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata: {namespace: search, name: ranker, creationTimestamp: "2025-03-09T20:00:00Z"}
  spec:
    nodeName: gpu-3
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: "2"}}}]
  status: {phase: Running}
- apiVersion: v1
  kind: Pod
  metadata: {namespace: fraud, name: retrain, creationTimestamp: "2025-03-10T09:00:00Z"}
  spec:
    containers: [{name: main, resources: {limits: {nvidia.com/gpu: "4"}}}]
  status: {phase: Pending}
- apiVersion: v1
  kind: ResourceQuota
  metadata: {namespace: search, name: gpus}
  status: {hard: {requests.nvidia.com/gpu: "3"}, used: {requests.nvidia.com/gpu: "3"}}
