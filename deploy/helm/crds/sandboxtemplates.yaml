apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxtemplates.cluster.firesteel
spec:
  group: cluster.firesteel
  scope: Namespaced
  names: {kind: SandboxTemplate, plural: sandboxtemplates, singular: sandboxtemplate}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .spec.tenant}
        - {name: Template, type: string, jsonPath: .status.template.name}
        - {name: Snapshot, type: string, jsonPath: .status.template.snapshot}
        - {name: Error, type: string, jsonPath: .status.error}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [tenant]
              x-kubernetes-validations:
                - rule: self.tenant == oldSelf.tenant && has(self.name) == has(oldSelf.name) && (!has(self.name) || self.name == oldSelf.name)
                  message: the tenant and the name cannot change
              properties:
                tenant: &name
                  type: string
                  pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                  maxLength: 128
                name:
                  <<: *name
                  description: Its name in the API. By default it is the resource's.
                definition:
                  type: object
                  description: The body of PUT /v1/templates/NAME.
                  properties:
                    image: {type: string}
                    dockerfile: {type: string}
                    from: {type: string}
                    setup: &strings {type: array, items: {type: string}}
                    start: {type: string}
                    ready: {type: string}
                    ready_seconds: {type: integer, minimum: 0, maximum: 3600}
                    env: {type: object, additionalProperties: {type: string}}
                    workdir: {type: string}
                    user: {type: string}
                    cpus: {type: integer, minimum: 1, maximum: 32}
                    memory_mib: {type: integer, minimum: 1, maximum: 4294967295}
                policy:
                  type: object
                  description: The most that its set-up may reach. By default that is the public internet.
                  properties:
                    allow_only: *strings
                    allow_private: *strings
                    deny: *strings
            status:
              type: object
              properties:
                observedGeneration: {type: integer}
                error: {type: string}
                template:
                  type: object
                  description: The last that could be built, as the API gives it.
                  x-kubernetes-preserve-unknown-fields: true
