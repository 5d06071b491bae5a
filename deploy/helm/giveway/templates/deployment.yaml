apiVersion: apps/v1
kind: Deployment
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
  labels: { {{- include "giveway.selector" . -}} }
spec:
  replicas: {{ ternary 1 .Values.replicas .Values.shadow }}
  selector:
    matchLabels: { {{- include "giveway.selector" . -}} }
  template:
    metadata:
      labels: { {{- include "giveway.selector" . -}} }
    spec:
      serviceAccountName: giveway
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { {{- include "giveway.selector" . -}} }
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: giveway
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --kubernetes
            - --namespace={{ .Release.Namespace }}
            - --policy=/etc/giveway/policy.yaml
            - --health=:8081
            {{- if .Values.shadow }}
            - --shadow
            {{- else }}
            - --reports=:8082
            - --reports-url=http://giveway.{{ .Release.Namespace }}.svc:8082
            {{- end }}
          ports:
            - {name: health, containerPort: 8081}
            - {name: reports, containerPort: 8082}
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
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: policy, mountPath: /etc/giveway, readOnly: true}
      volumes:
        - name: policy
          configMap: {name: giveway-policy}
{{- if and (gt (int .Values.replicas) 1) (not .Values.shadow) }}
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
