{{- if .Values.priorityClasses }}
{{- $classes := deepCopy .Values.priorityClasses }}
{{- $protected := include "giveway.tiersWith" (dict "policy" .Values.policy "flag" "protected") | fromJsonArray }}
{{- range $tier, $_ := (fromYaml (toString .Values.policy)).tiers }}
{{- if and (not (hasKey $classes $tier)) (regexMatch "^[a-z0-9-]*[a-z0-9]$" $tier) }}
{{- $_ := set $classes $tier (ternary 1000000000 1000 (has $tier $protected)) }}
{{- end }}
{{- end }}
{{- range $tier, $value := $classes }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: giveway-{{ $tier }}
value: {{ int $value }}
description: Giveway's tier {{ $tier }}.
{{- end }}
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
