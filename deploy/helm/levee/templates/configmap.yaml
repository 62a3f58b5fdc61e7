apiVersion: v1
kind: ConfigMap
metadata: {{- include "levee.metadata" . | nindent 2 }}
data:
  levee.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
