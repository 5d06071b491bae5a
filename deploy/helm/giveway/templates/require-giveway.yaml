{{- if and .Values.requireInNamespaces (not .Values.shadow) (not .Values.handBack) }}
{{- if not (kindIs "slice" .Values.requireInNamespaces) }}
{{- fail "requireInNamespaces must be a list, as in --set 'requireInNamespaces={research}'" }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: giveway-required
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  variables:
    - name: wantsGpus
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
            name.matches('^(nvidia[.]com/(gpu|mig-)|amd[.]com/gpu|deviceclass[.]resource[.]kubernetes[.]io/)')
            && string(c.resources.limits[name]) != '0'))
        || ['gpu-fraction', 'gpu-memory', 'giveway.dev/gpu-fraction'].exists(key,
          key in object.metadata.?annotations.orValue({}))
    - name: goesToGiveway
      expression: "object.spec.schedulerName == 'giveway' && !has(object.spec.nodeName)"
  validations:
    - expression: "!variables.wantsGpus || variables.goesToGiveway"
      message: "a GPU pod in this namespace needs schedulerName: giveway, and no nodeName"
    # A pod only names its claims, which may not exist yet. So any of them may be for GPUs.
    - expression: "size(object.spec.?resourceClaims.orValue([])) == 0 || variables.goesToGiveway"
      message: "a pod with resourceClaims in this namespace needs schedulerName: giveway, and no nodeName"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: giveway-required
spec:
  policyName: giveway-required
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: {{ toJson .Values.requireInNamespaces }}
{{- end }}
