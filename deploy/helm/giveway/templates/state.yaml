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
# Nothing runs as this account. Its annotation tells the policy giveway-shares how cards are shared.
# A ConfigMap will not do: once a policy with such a parameter is removed, the API server stops
# watching ConfigMaps for all policies until it restarts. It watches accounts in any case.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: giveway-means
  namespace: {{ .Release.Namespace | quote }}
automountServiceAccountToken: false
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
