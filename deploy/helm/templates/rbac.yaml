{{- range list "node" "gateway" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: firesteel-{{ . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: firesteel-{{ . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: firesteel-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: firesteel-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: firesteel-node
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch, list]}
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
  - {apiGroups: [cluster.firesteel], resources: [sandboxtemplates], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: firesteel-gateway
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
  - {apiGroups: [cluster.firesteel], resources: [sandboxtemplates], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [cluster.firesteel], resources: [sandboxtemplates/status], verbs: [patch]}
---
# Each node watches whether it has been cordoned.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: firesteel-node-{{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: firesteel-node-{{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: firesteel-node-{{ .Release.Namespace }}}
subjects:
  - {kind: ServiceAccount, name: firesteel-node, namespace: {{ .Release.Namespace | quote }}}
