{{- if and .Values.optInNamespaces (not .Values.shadow) (not .Values.handBack) }}
{{- if not (kindIs "slice" .Values.optInNamespaces) }}
{{- fail "optInNamespaces must be a list, as in --set 'optInNamespaces={research}'" }}
{{- end }}
{{- $api := include "giveway.mutatingApi" . }}
{{- if not $api }}
{{- fail "optInNamespaces needs MutatingAdmissionPolicy: Kubernetes 1.36, or 1.34 with --feature-gates=MutatingAdmissionPolicy=true and --runtime-config=admissionregistration.k8s.io/v1beta1=true" }}
{{- end }}
{{- if or (has .Release.Namespace .Values.optInNamespaces) (has "kube-system" .Values.optInNamespaces) }}
{{- fail "optInNamespaces may have neither Giveway's own namespace nor kube-system, since Giveway needs their pods to start" }}
{{- end }}
# Pods with no GPU are taken too, or a gang with a launcher or a head would never be whole.
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: giveway-opt-in
spec:
  reinvocationPolicy: IfNeeded
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: needs-a-scheduler
      expression: "!has(object.spec.nodeName)"
    - name: is-no-daemon
      expression: "!object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'DaemonSet')"
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: "[JSONPatch{op: 'add', path: '/spec/schedulerName', value: 'giveway'}]"
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: giveway-opt-in
spec:
  policyName: giveway-opt-in
  matchResources:
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: {{ toJson .Values.optInNamespaces }}
{{- end }}
