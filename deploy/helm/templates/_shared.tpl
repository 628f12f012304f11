{{- define "firesteel.labels" -}}
app.kubernetes.io/name: firesteel
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "firesteel.image" -}}
{{ required "set image; deploy/Dockerfile builds one" .Values.image | quote }}
{{- end }}

{{- define "firesteel.secret" -}}
{{ .Values.clusterSecret | default "firesteel-cluster" | quote }}
{{- end }}
