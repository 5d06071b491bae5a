image:
  # Build the Dockerfile, push the image, and name it here.
  repository: giveway
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One leads. With two, the other takes over within 15 s of a crash. Two need a database in `secret`.
replicas: 1

# Only say what Giveway would do, in its log. It then gets no right to write.
shadow: false

# The policy file, as text, since the order of its tiers matters: --set-file policy=FILE
# A change applies without a restart.
policy: |
  # No team's pods are protected until it is given a cap.
  team_defaults: {protected: 0}
  # Replicas past that cap run unprotected, instead of waiting.
  tiers:
    critical: {serve_past_cap: true}
# Check the policy in a Job first, so that one which Giveway would refuse fails the release.
checkPolicy: true

# Make the CustomResourceDefinitions of Team, Reservation and TeamQueue. Set this to false if you
# may not, or if someone else applies the chart's folder 'definitions'.
crds: true

# Where use is read from, for idle reclaim and the ledger. It has to scrape dcgm-exporter.
prometheus:
  url: ""
  labels: {}  # These pick one cluster of several.
  headers: {}  # As in {X-Scope-OrgID: ml}, for Mimir.
  tokenKey: ""  # Keys of the Secret below: a bearer token, and a private authority's certificate.
  caKey: ""

# A Secret of yours. Each of these keys may be there, and holds a URL:
#   database (PostgreSQL, for the ledger), webhook, prometheus (in place of url, with a password)
secret: ""

# With no database, the ledger is an SQLite file on this claim, or else goes with the pod.
ledgerClaim: ""

# A PriorityClass named giveway-TIER for each of these, which only Giveway's pods may use.
# Any other tier of the policy gets 1000000000 if it is protected, else 1000, but no more than
# the tier above it.
priorityClasses:
  critical: 1000000000
  standard: 1000
  experiment: 0

# Annotate and taint the nodes on which room is being kept. This needs the right to patch nodes.
markNodes: true
# Give that taint a key that Cluster Autoscaler overlooks. With false, it is giveway.dev/kept.
statusTaint: true

# The ConfigMap that NVIDIA's mig-manager reads, as NAMESPACE/NAME. With this, Giveway may change
# MIG layouts: it gets the rights to patch nodes and that ConfigMap. See docs/admin/mig.md.
migConfigMap: ""

# Namespaces whose new pods all go to Giveway, whatever their manifests say.
# This needs MutatingAdmissionPolicy, which Kubernetes has by default from 1.36.
optInNamespaces: []

# Add the GPU resource to a pod that asks for a part of a card only by a key, such as KAI's
# gpu-fraction. This does nothing where the cluster has no MutatingAdmissionPolicy.
completeShares: true

# To leave Giveway, name an image of kube-scheduler here. That then places the pods that name Giveway.
handBack: ""

# Namespaces whose GPU pods, and pods with DRA claims, must name Giveway as their scheduler.
requireInNamespaces: []

# Who may run 'giveway status', which shows the names of every team's jobs.
statusReaders:
  - {kind: Group, apiGroup: rbac.authorization.k8s.io, name: "system:authenticated"}

priorityClassName: system-cluster-critical
resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 2Gi}
nodeSelector: {}
tolerations: []
