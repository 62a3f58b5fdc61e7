{{- define "levee.name" -}}
{{- ternary .Release.Name (printf "%s-levee" .Release.Name) (contains "levee" .Release.Name) | trunc 57 | trimSuffix "-" -}}
{{- end }}

{{- define "levee.selector" -}}
app.kubernetes.io/name: levee
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "levee.metadata" -}}
name: {{ include "levee.name" . }}
labels: {{- include "levee.selector" . | nindent 2 }}
{{- end }}
