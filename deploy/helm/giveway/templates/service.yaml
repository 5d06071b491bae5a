# Pods report their checkpoints here. It is headless, so that they can try each replica for the leader.
apiVersion: v1
kind: Service
metadata:
  name: giveway
  namespace: {{ .Release.Namespace | quote }}
spec:
  clusterIP: None
  selector: { {{- include "giveway.selector" . -}} }
  ports:
    - {name: reports, port: 8082}
    - {name: metrics, port: 8083}
