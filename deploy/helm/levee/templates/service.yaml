apiVersion: v1
kind: Service
metadata: {{- include "levee.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "levee.selector" . | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.port }}, targetPort: http }
---
# A Service of its own, so that exposing the gateway never exposes its admin API.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "levee.name" . }}-admin
  labels: {{- include "levee.selector" . | nindent 4 }}
spec:
  selector: {{- include "levee.selector" . | nindent 4 }}
  ports:
    - { name: admin, port: 9080, targetPort: admin }
