{{- if not .Values.clusterSecret }}
apiVersion: v1
kind: Secret
metadata:
  name: firesteel-cluster
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace "firesteel-cluster").data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $ca := genCA "firesteel" 3650 }}
  {{- $node := genSignedCert "node.cluster.firesteel" nil (list "node.cluster.firesteel") 3650 $ca }}
  {{- $service := printf "firesteel.%s" $.Release.Namespace }}
  {{- $names := list "firesteel" $service (printf "%s.svc" $service) (printf "%s.svc.cluster.local" $service) "localhost" }}
  {{- $gateway := genSignedCert "firesteel gateway" nil $names 3650 $ca }}
  key: {{ randBytes 32 | b64enc }}
  ca.crt: {{ $ca.Cert | b64enc }}
  tls.crt: {{ $node.Cert | b64enc }}
  tls.key: {{ $node.Key | b64enc }}
  gateway.crt: {{ $gateway.Cert | b64enc }}
  gateway.key: {{ $gateway.Key | b64enc }}
  {{- end }}
{{- end }}
