{{- define "giveway.selector" -}}
app.kubernetes.io/name: giveway
{{- end }}

{{- define "giveway.subjects" -}}
subjects:
  - {kind: ServiceAccount, name: giveway, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{/* The names of the policy's tiers that have a flag set, as JSON. */}}
{{- define "giveway.tiersWith" -}}
{{- $found := list }}
{{- range $name, $tier := (fromYaml (toString .policy)).tiers }}
{{- if has (lower (toString (get (default dict $tier) $.flag))) (list "true" "yes" "1") }}
{{- $found = append $found $name }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}
