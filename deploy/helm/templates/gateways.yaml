{{- $gateway := .Values.gateway }}
{{- if and .Values.clusterSecret (not $gateway.tlsSecret) (not $gateway.plainHttp) }}
{{- fail "with clusterSecret, set gateway.tlsSecret or gateway.plainHttp" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: firesteel-gateway
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels: {{- include "firesteel.labels" "gateway" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "firesteel.labels" "gateway" | nindent 8 }}
    spec:
      serviceAccountName: firesteel-gateway
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {runAsNonRoot: true, runAsUser: 65534, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "firesteel.labels" "gateway" | nindent 14 }}
      containers:
        - name: gateway
          image: {{ include "firesteel.image" . }}
          command: [firesteel]
          args:
            - cluster
            - gateway
            - --listen=0.0.0.0:7070
            - --cluster-secrets=/etc/firesteel/cluster
            {{- if $gateway.plainHttp }}
            - --plain-http
            {{- else }}
            - --tls-cert=/etc/firesteel/tls/tls.crt
            - --tls-key=/etc/firesteel/tls/tls.key
            {{- end }}
            {{- if .Values.previewDomain }}
            - --preview-domain={{ .Values.previewDomain }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7070}
          readinessProbe:
            httpGet: {path: /healthz, port: api, scheme: {{ ternary "HTTP" "HTTPS" $gateway.plainHttp }}}
          # It goes on listening until the Service has let go of it.
          lifecycle:
            preStop: {sleep: {seconds: 3}}
          resources: {{ toJson $gateway.resources }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cluster, mountPath: /etc/firesteel/cluster, readOnly: true}
            {{- if not $gateway.plainHttp }}
            - {name: tls, mountPath: /etc/firesteel/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: cluster
          secret:
            secretName: {{ include "firesteel.secret" . }}
            items: [{key: key, path: key}, {key: ca.crt, path: ca.crt}]
        {{- if $gateway.plainHttp }}
        {{- else if $gateway.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote $gateway.tlsSecret }}}
        {{- else }}
        - name: tls
          secret:
            secretName: firesteel-cluster
            items: [{key: gateway.crt, path: tls.crt}, {key: gateway.key, path: tls.key}]
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: firesteel
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "firesteel.labels" "gateway" | nindent 4 }}
  ports:
    - {name: api, port: {{ $gateway.service.port }}, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: firesteel-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "firesteel.labels" "gateway" | nindent 6 }}
