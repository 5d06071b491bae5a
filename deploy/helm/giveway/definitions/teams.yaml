# Do not edit. This is made by: python -m tests.drivers.kubernetes.declared.definitions
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: teams.giveway.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: giveway.dev
  scope: Cluster
  names:
    kind: Team
    plural: teams
    categories:
    - giveway
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        type: object
        description: A team of Giveway's policy, with the keys of the policy file.
        required:
        - spec
        properties:
          spec:
            type: object
            properties:
              limit:
                description: The most GPUs that its running jobs may hold.
                x-kubernetes-preserve-unknown-fields: true
                minimum: 0
                maximum: 1000000000.0
                nullable: true
              cpu_limit:
                description: The most CPUs that its running jobs may ask for.
                type: number
                maximum: 1000000000.0
                minimum: 0
                exclusiveMinimum: true
                nullable: true
              memory_limit:
                description: The most memory that its running jobs may ask for, as in 256G.
                type: string
                nullable: true
              mig_limit:
                description: The most slices of each MIG profile that its running jobs may ask for by name.
                type: object
                additionalProperties:
                  type: integer
                  minimum: 0
                nullable: true
              weight:
                description: Its weight in the fair share of borrowed GPUs.
                x-kubernetes-preserve-unknown-fields: true
                minimum: 0
                maximum: 1000000000.0
                nullable: true
              protected:
                description: 'Its cap: the most GPUs that its protected jobs may hold.'
                type: number
                minimum: 0
                maximum: 1000000000.0
                nullable: true
              budget:
                description: What it may spend in a calendar month.
                type: object
                properties:
                  gpu_hours:
                    type: number
                    minimum: 0
                    maximum: 1000000000.0
                    nullable: true
                  money:
                    type: number
                    minimum: 0
                    maximum: 1000000000.0
                    nullable: true
                x-kubernetes-preserve-unknown-fields: true
                nullable: true
              reclaim_idle:
                description: Whether its idle jobs are reclaimed. By default its ancestors decide, or the job's tier.
                type: boolean
                nullable: true
              parent:
                x-kubernetes-int-or-string: true
                minLength: 1
                nullable: true
              guarantee:
                description: The GPUs that it has a right to. By default, the sum of its children's guarantees.
                x-kubernetes-preserve-unknown-fields: true
                minimum: 0
                maximum: 1000000000.0
                nullable: true
              lending_limit:
                description: How much of its unused guarantee other teams may borrow.
                x-kubernetes-preserve-unknown-fields: true
                minimum: 0
                maximum: 1000000000.0
                nullable: true
              users:
                type: array
                items:
                  x-kubernetes-int-or-string: true
                  minLength: 1
                nullable: true
              groups:
                type: array
                items:
                  x-kubernetes-int-or-string: true
                  minLength: 1
                nullable: true
              namespaces:
                type: array
                items:
                  x-kubernetes-int-or-string: true
                  minLength: 1
                nullable: true
              queues:
                description: 'Kubernetes: the LocalQueues by which pods select it, each as NAMESPACE/NAME.'
                type: array
                items:
                  x-kubernetes-int-or-string: true
                  minLength: 1
                nullable: true
              admins:
                description: 'One machine: the users who may cancel, hold and change its jobs.'
                type: array
                items:
                  x-kubernetes-int-or-string: true
                  minLength: 1
                nullable: true
              admin_groups:
                description: The Unix groups whose members are its admins too.
                type: array
                items:
                  x-kubernetes-int-or-string: true
                  minLength: 1
                nullable: true
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: This says whether the spec is in force.
            type: object
            properties:
              observedGeneration:
                type: integer
              conditions:
                type: array
                items:
                  description: This is a condition in the form that Kubernetes' tools expect.
                  type: object
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    lastTransitionTime:
                      type: string
              accepted:
                description: The spec that was last accepted. It stands in for one that is refused.
                type: object
                x-kubernetes-preserve-unknown-fields: true
    additionalPrinterColumns:
    - name: Parent
      type: string
      jsonPath: .spec.parent
      priority: 0
    - name: Guarantee
      type: string
      jsonPath: .spec.guarantee
      priority: 0
    - name: Limit
      type: string
      jsonPath: .spec.limit
      priority: 0
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
