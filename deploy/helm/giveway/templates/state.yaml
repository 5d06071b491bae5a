# Made empty here and filled by the scheduler, which so needs no right to create anything.
# They stay through shadow mode, since running pods are sealed with the key.
{{- range list "giveway-state" "giveway-status" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ . }}
  namespace: {{ $.Release.Namespace | quote }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: giveway-seal
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
