{{- define "giveway.selector" -}}
app.kubernetes.io/name: giveway
{{- end }}

{{- define "giveway.subjects" -}}
subjects:
  - {kind: ServiceAccount, name: giveway, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
