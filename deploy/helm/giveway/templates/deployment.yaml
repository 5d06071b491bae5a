{{- $several := and (gt (int .Values.replicas) 1) (not .Values.shadow) }}
{{- if and $several (or .Values.ledgerClaim (not .Values.secret)) }}
{{- fail "two replicas cannot share an SQLite ledger: name a Secret with the key database in 'secret', and no ledgerClaim" }}
{{- end }}
{{- if and (or .Values.prometheus.tokenKey .Values.prometheus.caKey) (not .Values.secret) }}
{{- fail "prometheus.tokenKey and caKey are keys of a Secret: name it in 'secret'" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
  labels: { {{- include "giveway.selector" . -}} }
spec:
  replicas: {{ if .Values.handBack }}0{{ else }}{{ ternary 1 .Values.replicas .Values.shadow }}{{ end }}
  {{- if .Values.ledgerClaim }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: { {{- include "giveway.selector" . -}} }
  template:
    metadata:
      labels: { {{- include "giveway.selector" . -}} }
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8083"}
    spec:
      serviceAccountName: giveway
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- include "giveway.podSettings" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { {{- include "giveway.selector" . -}} }
      containers:
        - name: giveway
          image: {{ include "giveway.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --kubernetes
            - --namespace={{ .Release.Namespace }}
            - --policy=/etc/giveway/policy.yaml
            - --health=:8081
            - --dashboard=127.0.0.1:8080
            - --metrics=:8083
            {{- if .Values.shadow }}
            - --shadow
            {{- else }}
            - --reports=:8082
            - --reports-url=http://giveway.{{ .Release.Namespace }}.svc:8082
            {{- if .Values.statusTaint }}
            - --status-taint
            {{- end }}
            {{- with .Values.migConfigMap }}
            - {{ printf "--mig-config=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.prometheus.url }}
            - {{ printf "--prometheus=%s" . | quote }}
            {{- end }}
            {{- range $name, $value := .Values.prometheus.labels }}
            - {{ printf "--prometheus-label=%s=%v" $name $value | quote }}
            {{- end }}
            {{- range $name, $value := .Values.prometheus.headers }}
            - {{ printf "--prometheus-header=%s=%v" $name $value | quote }}
            {{- end }}
            {{- with .Values.prometheus.tokenKey }}
            - --prometheus-token-file=/etc/giveway-secret/{{ . }}
            {{- end }}
            {{- with .Values.prometheus.caKey }}
            - --prometheus-ca=/etc/giveway-secret/{{ . }}
            {{- end }}
          env:
            - {name: GIVEWAY_HOME, value: /var/lib/giveway}
            {{- range ternary (list "database" "webhook" "prometheus") list (ne .Values.secret "") }}
            - name: GIVEWAY_{{ upper . }}
              valueFrom:
                secretKeyRef:
                  name: {{ $.Values.secret | quote }}
                  key: {{ . }}
                  optional: {{ not (and $several (eq . "database")) }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8081}
            - {name: reports, containerPort: 8082}
            - {name: metrics, containerPort: 8083}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
          # Taking in a large cluster holds the loop for some seconds.
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
            failureThreshold: 9
          {{- include "giveway.containerSettings" . | nindent 10 }}
          volumeMounts:
            - {name: policy, mountPath: /etc/giveway, readOnly: true}
            - {name: ledger, mountPath: /var/lib/giveway}
            # SQLite sorts a large ledger's rows in temporary files.
            - {name: scratch, mountPath: /tmp}
            {{- if .Values.secret }}
            - {name: secret, mountPath: /etc/giveway-secret, readOnly: true}
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: {}
        - name: ledger
          {{- if .Values.ledgerClaim }}
          persistentVolumeClaim: {claimName: {{ .Values.ledgerClaim | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- if .Values.secret }}
        - name: secret
          secret: {secretName: {{ .Values.secret | quote }}}
        {{- end }}
        - name: policy
          configMap: {name: giveway-policy}
{{- if $several }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { {{- include "giveway.selector" . -}} }
{{- end }}
