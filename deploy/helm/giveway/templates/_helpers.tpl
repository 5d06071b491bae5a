{{- define "giveway.selector" -}}
app.kubernetes.io/name: giveway
{{- end }}

{{- define "giveway.subjects" -}}
subjects:
  - {kind: ServiceAccount, name: giveway, namespace: {{ .Release.Namespace | quote }}}
{{- end }}

{{- define "giveway.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* What every pod of the chart has in its spec. */}}
{{- define "giveway.podSettings" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What every container of the chart has. */}}
{{- define "giveway.containerSettings" -}}
resources: {{ toJson .Values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The tiers that a policy's text states, as JSON. As in Giveway, the case of keys is ignored. */}}
{{- define "giveway.tiers" -}}
{{- $tiers := dict }}
{{- range $section, $stated := fromYaml (toString .) }}
{{- if and (eq (lower $section) "tiers") (kindIs "map" $stated) }}
{{- range $name, $rules := $stated }}
{{- $lowered := dict }}
{{- range $key, $value := ternary $rules dict (kindIs "map" $rules) }}
{{- $_ := set $lowered (lower $key) $value }}
{{- end }}
{{- $_ := set $tiers $name $lowered }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $tiers }}
{{- end }}

{{/* The names of the policy's tiers that have a flag set, as JSON. */}}
{{- define "giveway.tiersWith" -}}
{{- $found := list }}
{{- range $name, $tier := include "giveway.tiers" .policy | fromJson }}
{{- if has (lower (toString (get $tier $.flag))) (list "true" "yes" "1") }}
{{- $found = append $found $name }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/*
The names of the policy's tiers from the highest to the lowest, as JSON. Helm's maps forget their
order, so this goes by where each name first stands as a key, from "tiers" on.
*/}}
{{- define "giveway.tiersInOrder" -}}
{{- $text := regexReplaceAll `(?m)(^|\s)#.*$` (toString .) "" }}
{{- $text = regexSplit `(?i)\btiers["']?\s*:` $text 2 | last }}
{{- $byPlace := dict }}
{{- range $name, $_ := include "giveway.tiers" . | fromJson }}
{{- $before := regexSplit (printf `[\s{,"']%s["']?\s*:` (regexQuoteMeta $name)) $text 2 | first }}
{{- $_ := set $byPlace (printf "%09d %s" (len $before) $name) $name }}
{{- end }}
{{- $names := list }}
{{- range $byPlace }}
{{- $names = append $names . }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/* The newest version in which the cluster has MutatingAdmissionPolicy, or nothing. */}}
{{- define "giveway.mutatingApi" -}}
{{- $api := "" }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $api = printf "admissionregistration.k8s.io/%s" . }}
{{- end }}
{{- end }}
{{- $api }}
{{- end }}
