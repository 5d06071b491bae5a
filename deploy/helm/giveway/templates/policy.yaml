apiVersion: v1
kind: ConfigMap
metadata:
  name: giveway-policy
  namespace: {{ .Release.Namespace | quote }}
data:
  {{- if not (kindIs "string" .Values.policy) }}
  {{- fail "policy must be text: use --set-file policy=FILE, or 'policy: |' in a values file" }}
  {{- end }}
  policy.yaml: {{ toJson .Values.policy }}
