{{- if .Values.priorityClasses }}
{{- $classes := deepCopy .Values.priorityClasses }}
{{- $protected := include "giveway.tiersWith" (dict "policy" .Values.policy "flag" "protected") | fromJsonArray }}
{{- $validName := "^[a-z0-9]+(([.]|-+)[a-z0-9]+)*$" }}
{{- $above := 1000000000 }}
{{- range $tier := include "giveway.tiersInOrder" .Values.policy | fromJsonArray }}
{{- if and (not (hasKey $classes $tier)) (regexMatch $validName (printf "giveway-%s" $tier)) }}
{{- $_ := set $classes $tier (min $above (ternary 1000000000 1000 (has $tier $protected))) }}
{{- end }}
{{- if hasKey $classes $tier }}
{{- $above = min $above (get $classes $tier) }}
{{- end }}
{{- end }}
{{- $seesCluster := lookup "scheduling.k8s.io/v1" "PriorityClass" "" "system-cluster-critical" }}
{{- range $tier, $value := $classes }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: giveway-{{ $tier }}
  # No pod that names a class can be made once that is gone, and a Job's template cannot change.
  annotations: {helm.sh/resource-policy: keep}
value: {{ int $value }}
description: Giveway's tier {{ $tier }}.
{{- if $seesCluster }}
{{- $live := lookup "scheduling.k8s.io/v1" "PriorityClass" "" (printf "giveway-%s" $tier) }}
{{- $isOurs := eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) $.Release.Name }}
---
# A class's value cannot change. As a hook, the class is first deleted and made again.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: giveway-{{ $tier }}
  labels: {app.kubernetes.io/managed-by: Helm}
  annotations:
    helm.sh/hook: pre-rollback{{ if and $isOurs (ne (int $live.value) (int $value)) }},pre-install,pre-upgrade{{ end }}
    helm.sh/hook-delete-policy: before-hook-creation
    meta.helm.sh/release-name: {{ $.Release.Name | quote }}
    meta.helm.sh/release-namespace: {{ $.Release.Namespace | quote }}
value: {{ int $value }}
description: Giveway's tier {{ $tier }}.
{{- end }}
{{- end }}
{{- if not .Values.handBack }}
---
# Under kube-scheduler, such a class would preempt with no regard for the policy.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: giveway-priority-classes
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - expression: >-
        !has(object.spec.priorityClassName)
        || !object.spec.priorityClassName.startsWith('giveway-')
        || object.spec.schedulerName == 'giveway'
      message: "a giveway- PriorityClass needs schedulerName: giveway"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: giveway-priority-classes
spec:
  policyName: giveway-priority-classes
  validationActions: [Deny]
{{- end }}
{{- end }}
