# Do not edit. This is made by: python -m tests.drivers.kubernetes.declared.definitions
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: teamqueues.giveway.dev
spec:
  group: giveway.dev
  scope: Namespaced
  names:
    kind: TeamQueue
    plural: teamqueues
    categories:
    - giveway
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: A team's guarantee and use, and its waiting workloads in this namespace.
        properties:
          status:
            description: This is a team's quotas and use in all of its namespaces, and what waits in this one.
            type: object
            required:
            - team
            - guarantee
            - used
            - borrowed
            - protected
            - waiting
            properties:
              team:
                type: string
              guarantee:
                x-kubernetes-preserve-unknown-fields: true
              used:
                type: number
              borrowed:
                type: number
              protected:
                type: number
              waiting:
                description: How many workloads wait, listed or not.
                type: integer
              limit:
                x-kubernetes-preserve-unknown-fields: true
              protectedCap:
                type: number
              workloads:
                type: array
                maxItems: 50
                items:
                  description: This is the waiting pods of one gang or one controller, told by the first in line.
                  type: object
                  required:
                  - name
                  - pods
                  - gpus
                  - reason
                  - message
                  properties:
                    name:
                      type: string
                    pods:
                      type: integer
                    gpus:
                      type: number
                    reason:
                      type: string
                    message:
                      description: A duration in it counts from updatedAt.
                      type: string
                    tier:
                      type: string
                    place:
                      description: Its place among all teams' jobs.
                      type: integer
                    estimatedStart:
                      type: string
                    rough:
                      description: Whether that estimate is only rough.
                      type: boolean
              updatedAt:
                description: When this last changed.
                type: string
    additionalPrinterColumns:
    - name: Guarantee
      type: string
      jsonPath: .status.guarantee
      priority: 0
    - name: Used
      type: string
      jsonPath: .status.used
      priority: 0
    - name: Waiting
      type: string
      jsonPath: .status.waiting
      priority: 0
    - name: Next
      type: string
      jsonPath: .status.workloads[0].name
      priority: 0
    - name: Place
      type: string
      jsonPath: .status.workloads[0].place
      priority: 0
    - name: Tier
      type: string
      jsonPath: .status.workloads[0].tier
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.workloads[0].reason
      priority: 0
    - name: Start
      type: string
      jsonPath: .status.workloads[0].estimatedStart
      priority: 0
    - name: Limit
      type: string
      jsonPath: .status.limit
      priority: 1
    - name: Borrowed
      type: string
      jsonPath: .status.borrowed
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.workloads[0].message
      priority: 1
