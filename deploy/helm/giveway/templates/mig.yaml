{{- if and .Values.migConfigMap (not .Values.shadow) }}
{{- if not (regexMatch "^[a-z0-9][a-z0-9-]*/[a-z0-9][a-z0-9.-]*$" (toString .Values.migConfigMap)) }}
{{- fail "write migConfigMap as NAMESPACE/NAME, as in gpu-operator/mig-config" }}
{{- end }}
{{- $parts := splitList "/" .Values.migConfigMap }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: giveway-mig
  namespace: {{ first $parts | quote }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ last $parts | quote }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: giveway-mig
  namespace: {{ first $parts | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: giveway-mig}
{{ include "giveway.subjects" . }}
{{- end }}
