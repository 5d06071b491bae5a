{{- $api := include "giveway.mutatingApi" . }}
{{- if and .Values.completeShares $api (not .Values.shadow) (not .Values.handBack) }}
# A pod that asks for a part of a card by a key alone is given the resource that serves it best.
# The scheduler checks every such pod again, so whatever this misses gets a message there.
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: giveway-shares
spec:
  reinvocationPolicy: Never
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: ServiceAccount}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: has-a-key
      expression: >-
        ['gpu-fraction', 'gpu-memory', 'giveway.dev/gpu-fraction', 'giveway.dev/gpu-memory'].exists(key,
          key in object.metadata.?annotations.orValue({}) || key in object.metadata.?labels.orValue({}))
    # The policy that opts a namespace in may come after this one.
    - name: goes-to-giveway
      expression: >-
        !has(object.spec.nodeName) && (object.spec.schedulerName == 'giveway'
          || request.namespace in {{ toJson (.Values.optInNamespaces | default list) }}
            && !object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'DaemonSet'))
    - name: asks-for-no-gpu
      expression: >-
        size(object.spec.?resourceClaims.orValue([])) == 0
        && !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          c.?resources.?limits.orValue({}).exists(name,
            name.matches('^(nvidia[.]com/(gpu|mig-)|amd[.]com/gpu|deviceclass[.]resource[.]kubernetes[.]io/)')))
  variables:
    # These are the values of the pod's keys, in lower case. One that it lacks is empty.
    {{- $keys := dict "ourFraction" "giveway.dev/gpu-fraction" "kaiFraction" "gpu-fraction" "ourMemory" "giveway.dev/gpu-memory" "kaiMemory" "gpu-memory" "countText" "gpu-fraction-num-devices" "container" "gpu-fraction-container-name" "shared" "giveway.dev/shared-gpus" "isolated" "giveway.dev/isolated" "profile" "giveway.dev/mig" "models" "giveway.dev/gpu-model" }}
    {{- range $name, $key := $keys }}
    - name: {{ $name }}
      expression: >-
        object.metadata.?annotations[?'{{ $key }}'].or(object.metadata.?labels[?'{{ $key }}']).orValue('').trim().lowerAscii()
    {{- end }}
    - name: fractionText
      expression: "(variables.ourFraction != '' ? variables.ourFraction : variables.kaiFraction).replace(',', '.').replace(' ', '')"
    - name: memoryText
      expression: "variables.ourMemory != '' ? variables.ourMemory : variables.kaiMemory"
    # In thousandths of a card, rounded down as the scheduler rounds it.
    - name: fraction
      expression: >-
        variables.fractionText == '' ? 0 : int(0.000001 + (
          variables.fractionText.contains('/')
            ? 1000.0 * double(variables.fractionText.split('/')[0]) / double(variables.fractionText.split('/')[1])
            : double(variables.fractionText.replace('%', '').replace('m', ''))
              * (variables.fractionText.endsWith('%') ? 10.0 : variables.fractionText.endsWith('m') ? 1.0 : 1000.0)))
    - name: mebibytes
      expression: >-
        variables.memoryText == '' ? 0.0 : double(variables.memoryText.find('[0-9.]+'))
          * (variables.memoryText.contains('t') ? 1048576.0 : variables.memoryText.contains('g') ? 1024.0 : 1.0)
    - name: count
      expression: "variables.countText == '' ? 1 : int(double(variables.countText))"
    - name: modes
      expression: >-
        variables.isolated == 'true' ? ['mig', 'whole']
        : variables.profile != '' && variables.shared != 'true' ? ['mig']
        : variables.shared == 'false' ? ['whole'] : ['share', 'mig', 'replica', 'whole']
    # The scheduler publishes a line for each way to get a GPU, with the best first:
    # RESOURCE MODE THOUSANDTHS MEBIBYTES MOST PROFILE MODEL. One with no resource takes a claim.
    # A slice of 3/7 has half of its card's memory, and so does for a half.
    - name: serving
      expression: >-
        params.metadata.?annotations[?'giveway.dev/means'].orValue('').split('\n').filter(line, line != '').map(line, line.split(' ')).filter(means,
          means[1] in variables.modes && (means[2] == '428' ? 500 : int(means[2])) >= variables.fraction
          && double(means[3]) >= variables.mebibytes && int(means[4]) >= variables.count
          && variables.profile in ['', means[5]]
          && variables.models.replace('|', ',').split(',').exists(name, means[6].lowerAscii().contains(name.trim())))
    - name: resource
      expression: >-
        size(variables.serving) == 0 ? 'nvidia.com/gpu'
        : (variables.serving.map(means, means[0]).filter(name, name != '') + [''])[0]
    - name: isForInit
      expression: "object.spec.?initContainers.orValue([]).exists(c, c.name == variables.container)"
    - name: containers
      expression: "variables.isForInit ? object.spec.initContainers : object.spec.containers"
    - name: index
      expression: "variables.container == '' ? 0 : variables.containers.map(c, c.name).indexOf(variables.container)"
    - name: path
      expression: "(variables.isForInit ? '/spec/initContainers/' : '/spec/containers/') + string(variables.index) + '/resources'"
    - name: amount
      expression: "string(variables.count)"
    # By itself, Giveway's key for memory is only the least that a whole card has to have.
    - name: optsIn
      expression: "variables.fractionText + variables.kaiMemory + variables.shared + variables.isolated + variables.profile == ''"
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.fraction == 0 && variables.mebibytes == 0.0
          || variables.resource == '' || variables.index < 0 || variables.count < 1 ? [] :
          ['limits', 'requests'].map(section,
            section in dyn(variables.containers[variables.index].?resources.orValue({}))
              ? JSONPatch{op: 'add', path: variables.path + '/' + section + '/' + jsonpatch.escapeKey(variables.resource), value: variables.amount}
              : JSONPatch{op: 'add', path: variables.path + '/' + section, value: {variables.resource: variables.amount}})
          + (!variables.optsIn ? [] : has(object.metadata.annotations)
              ? [JSONPatch{op: 'add', path: '/metadata/annotations/giveway.dev~1shared-gpus', value: 'true'}]
              : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {'giveway.dev/shared-gpus': 'true'}}])
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: giveway-shares
spec:
  policyName: giveway-shares
  paramRef:
    name: giveway-means
    namespace: {{ .Release.Namespace | quote }}
    parameterNotFoundAction: Allow
{{- end }}
