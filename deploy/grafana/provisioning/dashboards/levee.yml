apiVersion: 1
providers:
  - name: levee
    folder: Levee
    type: file
    options: { path: /var/lib/levee-dashboards }
