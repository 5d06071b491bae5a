{{- /*
Helm would never upgrade these in a folder named crds, so they are templates.
An upgrade with --reuse-values may lack the value, and gets them too.
*/}}
{{- if ne (toString .Values.crds) "false" }}
{{ .Files.Get "definitions/teams.yaml" }}
---
{{ .Files.Get "definitions/reservations.yaml" }}
{{- /* TeamQueues go when nothing keeps them up to date. */}}
{{- if not (or .Values.shadow .Values.handBack) }}
---
{{ .Files.Get "definitions/teamqueues.yaml" }}
{{- end }}
{{- end }}
