apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "levee.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "levee.selector" . | nindent 6 }}
