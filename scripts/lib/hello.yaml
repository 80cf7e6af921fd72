# A two-replica web app for the demo and the tests, which substitute the image placeholder.
apiVersion: apps/v1
kind: Deployment
metadata: { name: hello }
spec:
  replicas: 2
  selector:
    matchLabels: { app: hello }
  template:
    metadata:
      labels: { app: hello }
    spec:
      terminationGracePeriodSeconds: 3
      containers:
        - name: web
          image: BUSYBOX
          command: [sh, -c, 'echo "Hello from $HOSTNAME, through ingress" >/tmp/index.html && exec httpd -f -p 8080 -h /tmp']
          readinessProbe:
            httpGet: { port: 8080 }
            periodSeconds: 1
            timeoutSeconds: 5
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: hello }
spec:
  minAvailable: 1
  selector:
    matchLabels: { app: hello }
---
apiVersion: v1
kind: Service
metadata: { name: hello }
spec:
  selector: { app: hello }
  ports: [{ port: 80, targetPort: 8080 }]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: { name: hello }
spec:
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: hello, port: { number: 80 } }
