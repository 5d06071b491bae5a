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
            name.matches('^(nvidia[.]com/(gpu|mig-)|amd[.]com/gpu)')
            && string(c.resources.limits[name]) != '0'))
  validations:
    - expression: >-
        !variables.wantsGpus || (object.spec.schedulerName == 'giveway' && !has(object.spec.nodeName))
      message: "a GPU pod in this namespace needs schedulerName: giveway, and no nodeName"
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
