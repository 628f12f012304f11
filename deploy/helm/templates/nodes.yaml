apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: firesteel-node
spec:
  selector:
    matchLabels: {{- include "firesteel.labels" "node" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "firesteel.labels" "node" | nindent 8 }}
    spec:
      serviceAccountName: firesteel-node
      nodeSelector: {{ toJson .Values.node.selector }}
      tolerations: {{ toJson .Values.node.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      # VMs outlive the pod, and so can be in neither its network, nor its PID namespace, nor its cgroup.
      hostNetwork: true
      hostPID: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: node
          image: {{ include "firesteel.image" . }}
          command: [firesteel]
          args:
            - serve
            - --node=$(NODE_NAME)
            - --node-address=$(NODE_IP):{{ .Values.node.port }}
            - --listen=$(NODE_IP):{{ .Values.node.port }}
            - --cluster-secrets=/etc/firesteel/cluster
            - --cgroup=/sys/fs/cgroup/firesteel-node
            - --lease={{ .Values.node.lease }}
            - {{ printf "--store=%s" (required "set store.url" .Values.store.url) | quote }}
            {{- if .Values.publicUrl }}
            - {{ printf "--public-url=%s" .Values.publicUrl | quote }}
            {{- end }}
            {{- if .Values.previewDomain }}
            - --preview-domain={{ .Values.previewDomain }}
            {{- end }}
            {{- range .Values.node.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: FIRESTEEL_HOME, value: /var/lib/firesteel}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          {{- with .Values.store.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: node, containerPort: {{ .Values.node.port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: node, scheme: HTTPS}
          resources: {{ toJson .Values.node.resources }}
          # For /dev/kvm, the host's cgroups and the jail's namespaces.
          securityContext: {privileged: true}
          volumeMounts:
            - {name: home, mountPath: /var/lib/firesteel}
            - {name: cluster, mountPath: /etc/firesteel/cluster, readOnly: true}
      volumes:
        - name: home
          hostPath: {path: {{ quote .Values.node.home }}, type: DirectoryOrCreate}
        - name: cluster
          secret:
            secretName: {{ include "firesteel.secret" . }}
            defaultMode: 0400
            items:
              {{- range list "key" "ca.crt" "tls.crt" "tls.key" }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
