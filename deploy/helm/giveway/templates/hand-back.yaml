{{- if .Values.handBack }}
{{- if not (kindIs "string" .Values.handBack) }}
{{- fail "handBack must be the name of an image of kube-scheduler" }}
{{- end }}
# Neither a pod's scheduler nor a Job's template can be changed, so kube-scheduler takes our name.
apiVersion: v1
kind: ConfigMap
metadata:
  name: giveway-hand-back
  namespace: {{ .Release.Namespace | quote }}
data:
  config.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    # With Giveway's own Lease, the two never bind at the same time.
    leaderElection: {resourceNamespace: {{ .Release.Namespace | quote }}, resourceName: giveway}
    profiles:
      - schedulerName: giveway
        plugins:
          # It would give no notice, and its victims' Jobs could fail.
          postFilter: {disabled: [{name: DefaultPreemption}]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: giveway-hand-back
  namespace: {{ .Release.Namespace | quote }}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: giveway-hand-back-{{ . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ . }}"}
subjects:
  - {kind: ServiceAccount, name: giveway-hand-back, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: giveway-hand-back
  namespace: {{ .Release.Namespace | quote }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [giveway], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: giveway-hand-back
  namespace: {{ .Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: giveway-hand-back}
subjects:
  - {kind: ServiceAccount, name: giveway-hand-back, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: giveway-hand-back
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: giveway-hand-back}
  template:
    metadata:
      labels: {app.kubernetes.io/name: giveway-hand-back}
    spec:
      serviceAccountName: giveway-hand-back
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- include "giveway.podSettings" . | nindent 6 }}
      containers:
        - name: kube-scheduler
          image: {{ .Values.handBack | quote }}
          command: [kube-scheduler, --config=/etc/giveway/config.yaml, --secure-port=0]
          {{- include "giveway.containerSettings" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/giveway, readOnly: true}
      volumes:
        - name: config
          configMap: {name: giveway-hand-back}
{{- end }}
