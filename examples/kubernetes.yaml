# A master and eight workers. This has not been run on a real cluster. Make their key first:
#   kubectl create secret generic envusers --from-literal=ENVUSERS_CLUSTER_KEY=$(openssl rand -hex 16)
apiVersion: v1
kind: Service
metadata: {name: envusers-master}
spec: {clusterIP: None, selector: {role: master}, ports: [{port: 5557}]}
---
apiVersion: batch/v1
kind: Job
metadata: {name: envusers-master}
spec:
  backoffLimit: 0
  template:
    metadata: {labels: {role: master}}
    spec:
      restartPolicy: Never
      containers:
        - name: master
          image: your-image
          envFrom: [{secretRef: {name: envusers}}]
          command: [envusers, run, awm, --master, --expect-workers=8, --users=8000, "--host=env:8000"]
---
apiVersion: batch/v1
kind: Job
metadata: {name: envusers-workers}
spec:
  parallelism: 8
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: worker
          image: your-image
          envFrom: [{secretRef: {name: envusers}}]
          command: [envusers, run, awm, --worker, --master-host=envusers-master]
          resources: {requests: {cpu: "1"}}
