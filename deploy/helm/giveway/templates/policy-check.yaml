{{- /* An upgrade with --reuse-values may lack checkPolicy, and is checked too. */}}
{{- if and (ne (toString .Values.checkPolicy) "false") (gt (int .Values.replicas) 0) (not .Values.handBack) }}
{{- $installed := lookup "v1" "ServiceAccount" .Release.Namespace "giveway" }}
# A policy that Giveway would refuse fails the release here, before anything has been changed.
apiVersion: v1
kind: ConfigMap
metadata:
  name: giveway-policy-check
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  policy.yaml: {{ toJson .Values.policy }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: giveway-policy-check
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      {{- if $installed }}
      serviceAccountName: giveway
      {{- end }}
      {{- include "giveway.podSettings" . | nindent 6 }}
      containers:
        - name: check
          image: {{ include "giveway.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - check
            - /etc/giveway/policy.yaml
            {{- if $installed }}
            - --kubernetes
            - --namespace={{ .Release.Namespace }}
            {{- end }}
          env:
            - {name: GIVEWAY_HOME, value: /var/lib/giveway}
          {{- include "giveway.containerSettings" . | nindent 10 }}
          volumeMounts:
            - {name: policy, mountPath: /etc/giveway, readOnly: true}
            - {name: home, mountPath: /var/lib/giveway}
      volumes:
        - name: policy
          configMap: {name: giveway-policy-check}
        - name: home
          emptyDir: {}
{{- end }}
