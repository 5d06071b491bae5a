# A Team and a Reservation, as people write them for Kubernetes.
apiVersion: giveway.dev/v1
kind: Team
metadata: {name: ads}
spec:
  parent: research
  guarantee: 1
  limit: {H100: 8}
  lending_limit: 1
  cpu_limit: 48
  memory_limit: 256G
  mig_limit: {1g.10gb: 7}
  weight: 2
  protected: 1
  budget: {gpu_hours: 100, money: 400}
  reclaim_idle: true
  namespaces: [ads]
  queues: [ads/main]
---
apiVersion: giveway.dev/v1
kind: Reservation
metadata: {name: launch}
spec:
  team: ads
  gpus: 2
  nodes: [n0]
  start: 2027-01-12 14:00
  time_zone: Europe/Berlin
  duration: 2h
  repeat: weekdays
  until: 2027-02-01
  lend: false
  lead_time: 1d
  reason: a launch
