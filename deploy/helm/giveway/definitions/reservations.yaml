# Do not edit. This is made by: python -m tests.drivers.kubernetes.declared.definitions
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: reservations.giveway.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: giveway.dev
  scope: Cluster
  names:
    kind: Reservation
    plural: reservations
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
        description: A reservation of Giveway's policy, with the keys of the policy file.
        required:
        - spec
        properties:
          spec:
            type: object
            required:
            - start
            - duration
            properties:
              team:
                description: The team that gets the GPUs, with its children.
                x-kubernetes-int-or-string: true
                minLength: 1
                nullable: true
              gpus:
                description: How many GPUs it takes, in all or by model. By default, it takes all of its nodes.
                x-kubernetes-preserve-unknown-fields: true
                minimum: 0
                maximum: 1000000000.0
                nullable: true
              nodes:
                description: The nodes on which it takes them. By default, any.
                type: array
                items:
                  x-kubernetes-int-or-string: true
                  minLength: 1
                nullable: true
              cards:
                description: The numbers of the GPUs that it takes on each of its nodes.
                type: array
                items:
                  type: integer
                  minimum: 0
                nullable: true
              start:
                description: When it first begins, as in 2027-01-12 14:00. A replay also takes seconds on its clock.
                x-kubernetes-preserve-unknown-fields: true
                minLength: 1
                minimum: 0
                maximum: 100000000000.0
                nullable: true
              duration:
                description: How long it lasts.
                x-kubernetes-preserve-unknown-fields: true
                pattern: ^[0-9.Pp]
                minimum: 0
                nullable: true
              repeat:
                description: How often it recurs. By default, it does not.
                type: string
                enum:
                - daily
                - weekdays
                - weekly
                nullable: true
              until:
                description: The latest that it begins, if it recurs.
                x-kubernetes-preserve-unknown-fields: true
                minLength: 1
                minimum: 0
                maximum: 100000000000.0
                nullable: true
              time_zone:
                description: The zone of its dates, whose time of day it keeps, as in Europe/Berlin.
                x-kubernetes-int-or-string: true
                minLength: 1
                nullable: true
              lend:
                description: Whether jobs that save on notice may borrow the GPUs that its team leaves unused.
                type: boolean
                nullable: true
              lead_time:
                description: How long before its start it keeps off jobs that could not leave. By default, always.
                x-kubernetes-preserve-unknown-fields: true
                pattern: ^[0-9.Pp]
                minimum: 0
                nullable: true
              reason:
                description: What users are told.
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
    - name: Team
      type: string
      jsonPath: .spec.team
      priority: 0
    - name: Gpus
      type: string
      jsonPath: .spec.gpus
      priority: 0
    - name: Start
      type: string
      jsonPath: .spec.start
      priority: 0
    - name: Duration
      type: string
      jsonPath: .spec.duration
      priority: 0
    - name: Repeat
      type: string
      jsonPath: .spec.repeat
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
