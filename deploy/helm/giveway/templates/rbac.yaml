apiVersion: v1
kind: ServiceAccount
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: giveway
rules:
  - apiGroups: [""]
    resources: [pods, nodes, namespaces, persistentvolumes, persistentvolumeclaims]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch]}
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs, mpijobs]
    verbs: [list, watch]
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs], verbs: [list, watch]}
  - apiGroups: [scheduling.volcano.sh, scheduling.run.ai, scheduling.x-k8s.io, scheduling.k8s.io]
    resources: [podgroups]
    verbs: [list, watch]
  # These do not depend on 'crds', since the definitions may outlast it, or come from elsewhere.
  - {apiGroups: [giveway.dev], resources: [teams, reservations], verbs: [list, watch]}
  {{- if not .Values.shadow }}
  - {apiGroups: [giveway.dev], resources: [teams/status, reservations/status], verbs: [patch]}
  - {apiGroups: [giveway.dev], resources: [teamqueues], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, patch]}
  - apiGroups: [""]
    resources: [pods/status, persistentvolumes, persistentvolumeclaims]
    verbs: [patch]
  # A claim is made, and deleted again, for a pod that asks for a device as an extended resource.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, patch, update, create, delete]}
  # From Kubernetes 1.36, an allocation or a reservation needs the second of these as well.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status, resourceclaims/binding]
    verbs: [get, patch, update]
  # A workload is suspended and resumed, so that a preemption does not count as its failure.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, patch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, patch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, patch]}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [get, patch]}
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs, jaxjobs, xgboostjobs, paddlejobs, mpijobs]
    verbs: [get, patch]
  {{- if or .Values.markNodes .Values.migConfigMap }}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  {{- end }}
  {{- if include "giveway.tiersWith" (dict "policy" .Values.policy "flag" "overrides_budgets") | fromJsonArray }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: giveway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: giveway}
{{ include "giveway.subjects" . }}
{{- if not .Values.shadow }}
---
# Whoever has the role view, edit or admin in a namespace may read its TeamQueues.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: giveway-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - {apiGroups: [giveway.dev], resources: [teamqueues], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [giveway-state, giveway-status]
    verbs: [get, patch]
  - {apiGroups: [""], resources: [configmaps], resourceNames: [giveway-policy], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [giveway-seal], verbs: [get, patch]}
  - {apiGroups: [""], resources: [serviceaccounts], resourceNames: [giveway-means], verbs: [patch]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [giveway]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: giveway}
{{ include "giveway.subjects" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: giveway-status-reader
  namespace: {{ .Release.Namespace | quote }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [giveway-status], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [giveway], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: giveway-status-reader
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: giveway-status-reader}
subjects: {{ toJson .Values.statusReaders }}
{{- end }}
